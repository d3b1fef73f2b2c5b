"""Finds rotary embeddings by their structure, and hands their statements to a run-time site.

`flow` follows the values through a method and its helpers, and notes where a tensor's parts are
crossed, multiplied and added. `purity` tells whether those statements only compute, `slices`
chooses the ones to put off, and `edits` writes the code. `fusion.runtime.rotary` does the rest.
"""
