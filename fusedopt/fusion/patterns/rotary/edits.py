"""Replaces a rotation's steps by one call of a site."""

import ast
import functools
from typing import Any

from torch import nn

from fusedopt.fusion.analysis import dataflow, layers, syntax
from fusedopt.fusion.analysis.rewriting import Edit, Edits
from fusedopt.fusion.analysis.scope import Found, Scope, only_binds, unchanged
from fusedopt.fusion.analysis.source import Source, rebuild
from fusedopt.fusion.analysis.syntax import (
    SELF,
    Statements,
    all_of,
    assign,
    attribute,
    call,
    expression,
    seen_from,
    statements,
    variable,
)
from fusedopt.fusion.findings import ROTARY, Miss
from fusedopt.fusion.patterns import attention
from fusedopt.fusion.patterns.rotary.flow import Flows
from fusedopt.fusion.patterns.rotary.purity import Purity
from fusedopt.fusion.patterns.rotary.slices import Guards, Slice, Slicer, definition, loaded_by
from fusedopt.fusion.runtime import guards
from fusedopt.fusion.runtime.rotary import sites
from fusedopt.fusion.runtime.subclasses import PREFIX

_IMPURE = Miss(ROTARY, "its code does more than arithmetic on its arguments")


def fuse_rotations(scope: Scope | None, region: dataflow.Region, edits: Edits) -> None:
    """Without a scope, the region is one of a function that is no module's method."""

    def norm_guards(at: int) -> Guards | None:
        found = _norm_at(scope, region.steps[at])
        if found is None or region.steps[at] in edits.steps:
            return None
        norm, layer = found
        return [
            *norm.conditions,
            *seen_from(norm.code, [*unchanged(norm.value), *layer.conditions]),
        ]

    def harmless_guards(at: int) -> Guards | None:
        child = _child_at(scope, region.steps[at])
        if child is None or not guards.makes_new_tensor(child.value):
            return norm_guards(at)
        return [*child.conditions, call(guards.makes_new_tensor, child.code)]

    module = scope.module if scope else None
    purity = Purity(region.source, module)
    region = _into_optional_rotations(purity, region)
    is_inert = functools.partial(only_binds, source=region.source, module=module)
    for found in Slicer(purity, region, norm_guards, harmless_guards, is_inert).slices():
        if found is None:
            edits.misses += [] if _IMPURE in edits.misses else [_IMPURE]
        elif not any(region.steps[at] in edits.steps for at in set(found.steps) - found.kept):
            _Writer(scope, region, edits, found).write()


def _into_optional_rotations(purity: Purity, region: dataflow.Region) -> dataflow.Region:
    """The method with each `if angles is not None:` taken, so that the norms before can join in."""
    tests, source = [], region.source
    for step in () if region.nested else region.steps:
        if dataflow.optional_argument(source, step):
            inside = dataflow.Region(source, step.body, region.decide, True)
            tests += [step.test] if Flows(purity, inside.steps).rotations else []
    if not tests:
        return region
    return dataflow.Region(
        source, source.tree.body, lambda test: test in tests or region.decide(test)
    )


def _child_at(scope: Scope | None, step: ast.stmt) -> Found | None:
    match step:
        case ast.Assign([ast.Name()], ast.Call(function, [ast.Name()], [])) if scope:
            found = scope.find(function)
            return found if found and isinstance(found.value, nn.Module) else None
    return None


def _norm_at(scope: Scope | None, step: ast.stmt) -> tuple[Found, layers.Layer] | None:
    """The child that the step calls, if that normalizes one last dimension."""
    child = _child_at(scope, step)
    layer = layers.recognize(child.value) if child else None
    if child is None or layer is None or layer.style is None:
        return None
    return (child, layer) if sites.norm_of(layer.style, child.value).width != 0 else None


class _Writer:
    """While the flag is set, each step only notes the values that it would have read."""

    def __init__(
        self, scope: Scope | None, region: dataflow.Region, edits: Edits, found: Slice
    ) -> None:
        self.scope, self.region, self.edits, self.found = scope, region, edits, found
        self.norms: dict[int, Any] = {at: _norm_at(scope, region.steps[at]) for at in found.norms}
        labels = dict.fromkeys(layer.label for _, layer in self.norms.values())
        self.flag = edits.new_flag(" + ".join([*labels, ROTARY]))
        self.noted: dict[Any, str] = {}  # a variable for each value, by its name and definition
        self.body: list[ast.stmt] = []  # of the site's function

    def write(self) -> None:
        found, flag = self.found, variable(self.flag)
        checks = [call(sites.is_eager), *found.conditions, *found.needs.conditions]
        before = assign(self.flag, all_of(checks))
        if self.norms:
            before += assign(f"{self.flag}n", all_of([flag, *found.norm_conditions]))
            self.edits.absorbed += [norm.value for norm, _ in self.norms.values()]
        for at in found.steps:
            step = self.region.steps[at]
            lines = self._norm(at) if at in self.norms else self._notes(at)
            if at == found.steps[-1]:
                lines += self._call()
            if earlier := self.edits.steps.get(step):  # a view that two slices share
                branch = ast.If(flag, [*lines, ast.Pass()], [])
                self.edits.steps[step] = earlier._replace(before=(*before, branch, *earlier.before))
            else:
                lines += (step,) if at in found.kept else ()
                self.edits.steps[step] = Edit(flag, lines or statements("pass"), before)
            before = ()

    def _note(self, key: Any, value: ast.expr) -> tuple[str, Statements]:
        if key in self.noted:
            return self.noted[key], ()
        name = self.noted[key] = f"{self.flag}a{len(self.noted)}"
        return name, assign(name, value)

    def _notes(self, at: int) -> Statements:
        step = self.region.steps[at]
        lines: list[ast.stmt] = []
        for name in loaded_by(step):
            source = definition(self.region, at, name)
            own = (name == "self" and self.scope) or name in self.found.needs.definitions
            if self.region.source.is_local(name) and not own and source not in self.found.steps:
                noted, note = self._note((name, source), variable(name))
                lines += note
                self.body += assign(name, variable(noted))
        self.body.append(step)
        return tuple(lines)

    def _norm(self, at: int) -> Statements:
        """The site gets the norm and its input, or no norm and its result."""
        step, (norm, layer) = self.region.steps[at], self.norms[at]
        given, waits = variable(f"{self.flag}n{at}"), variable(f"{self.flag}n")
        operand = expression("{} if {} else {}", step.value.args[0], waits, step.value)
        noted, lines = self._note(at, operand)
        self.body += dataflow.assigning(step, call(given, variable(noted)))
        described = call(sites.norm_of, layer.style, norm.code)
        return lines + statements("{} = {} if {} else None", given, described, waits)

    def _call(self) -> Statements:
        found, needs = self.found, self.found.needs
        norms, noted = [f"{self.flag}n{at}" for at in self.norms], list(self.noted.values())
        settings = [f"{PREFIX}setting_{name}" for name in needs.settings]
        start: Statements = tuple(needs.definitions.values())
        if needs.settings or needs.methods:
            kinds = tuple(needs.methods.items()), tuple(needs.settings)
            start += assign("self", call(sites.settings, *kinds, *map(variable, settings)))
        results = _tuple_of([variable(name) for name in found.results])
        body = *start, *self.body, *statements("return {}", results)
        parameters = *norms, *noted, *settings
        site = _site(self.region.source, parameters, body, needs.reads_lengths, *needs.conditions)
        narrow = _tuple_of([self._can_narrow(name) for name in found.results])
        values = [*map(variable, noted), *(attribute(SELF, name) for name in needs.settings)]
        rotated = call(site, narrow, _tuple_of([variable(name) for name in norms]), *values)
        targets = "({}) = {{}}".format("{}, " * len(found.results))
        lines = statements(targets, *map(variable, found.results), rotated)
        return lines + statements("{} = " * len(noted) + "None", *map(variable, noted))

    def _can_narrow(self, name: str) -> ast.expr:
        at, conditions = self.found.steps[-1], None
        if self.scope:
            conditions = attention.only_attention_reads(self.scope, self.region, at, name)
        return syntax.node_for(False) if conditions is None else all_of(conditions)


def _tuple_of(parts: list[ast.expr]) -> ast.expr:
    return expression("({})".format("{}, " * len(parts)), *parts)


@functools.cache
def _site(
    source: Source,
    parameters: tuple[str, ...],
    body: Statements,
    reads_lengths: bool,
    *conditions: ast.expr,
) -> sites.Site:
    """Modules with the same code share a site, and so what it has learned.

    The conditions are in the cache's key, so a helper that is defined again gets a new site.
    """
    (tree,) = syntax.copied(list(statements(f"def rotation({', '.join(parameters)}): pass")))
    place = next(step for step in body if getattr(step, "col_offset", 0))
    lines = syntax.copied(list(body))
    for node in (tree, *(node for line in lines for node in ast.walk(line))):
        ast.copy_location(node, place)
    function = rebuild(Source(source.function, tree), lines)
    function.__defaults__ = function.__kwdefaults__ = None
    return sites.Site(function, reads_lengths)
