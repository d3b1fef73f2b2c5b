"""Pretrained models for the tests."""

import pytest


def fetch(name):
    """The model's name, once its weights are in Hugging Face's cache."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "model.safetensors")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("Hugging Face cannot be reached, and the model is not in its cache")
    return name
