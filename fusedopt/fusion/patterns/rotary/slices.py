"""Chooses the steps that a site runs in one go, at the last of them."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from fusedopt.fusion.analysis import dataflow
from fusedopt.fusion.patterns.rotary.flow import ALIAS, Chain, Flow, Flows, stored_by
from fusedopt.fusion.patterns.rotary.purity import COPIES, TRANSPOSES, Needs, Purity

Guards = list[ast.expr]


@dataclass
class Slice:
    """Positions in a region. A step that is not `kept` no longer runs at its own place."""

    steps: list[int]
    needs: Needs
    norms: list[int]
    kept: set[int] = field(default_factory=set)  # views that other code reads as well
    results: list[str] = field(default_factory=list)
    conditions: Guards = field(default_factory=list)
    norm_conditions: Guards = field(default_factory=list)  # under which the norms may wait too


def loaded_by(step: ast.AST) -> list[str]:
    nodes = dataflow.nodes_in(step)
    names = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    return list(dict.fromkeys(names))


def definition(region: dataflow.Region, at: int, name: str) -> int:
    """The last step before this one that may bind the name; -1 if there is none."""
    return next((p for p in reversed(range(at)) if name in stored_by(region.steps[p])), -1)


class Slicer:
    def __init__(
        self,
        purity: Purity,
        region: dataflow.Region,
        norm_guards: Callable[[int], Guards | None],
        harmless_guards: Callable[[int], Guards | None],
        is_inert: Callable[[ast.stmt], bool],
    ) -> None:
        """Two of the functions give guards that a step is a norm, and that it changes no tensor."""
        self.purity, self.region, self.flows = purity, region, Flows(purity, region.steps)
        self.norm_guards, self.harmless_guards = norm_guards, harmless_guards
        self.is_inert = is_inert

    def slices(self) -> Iterator[Slice | None]:
        """Each takes in as many rotations as it can. None stands for one that cannot be taken."""
        left = sorted(self.flows.rotations)
        while left:
            for count in range(len(left), 0, -1):
                flows = [flow for at in left[:count] for flow in self.flows.rotations[at]]
                if found := self._slice(flows, True) or self._slice(flows, False):
                    break
            yield found
            # What remains of these rotations, such as a cast, runs as it is.
            done = set(left[:count])
            left = [at for at in left if not any(done & f.steps for f in self.flows.rotations[at])]

    def _is_pure(self, at: int) -> bool:
        step = self.region.steps[at]
        return isinstance(step, ast.Assign) and self.purity.needs([step]) is not None

    def _before(self, chain: Chain) -> tuple[list[int], int | None]:
        """The casts, transposes and norm before a rotation that the kernel can do too."""
        steps = []
        for length in range(len(chain), 1, -1):
            link = chain[length - 1]
            if link.operation not in (*COPIES, *TRANSPOSES, ALIAS):
                break
            steps.append(link.at)
        else:
            if self.norm_guards(chain[0].at) is not None:
                return steps, chain[0].at
        while steps and steps[-1] not in self.flows.computing:
            steps.pop()
        return steps, None

    def _slice(self, flows: Sequence[Flow], extended: bool) -> Slice | None:
        steps, norms = {at for flow in flows for at in flow.steps}, set()
        for chain in (chain for flow in flows for chain in flow.chains) if extended else ():
            before, norm = self._before(chain)
            steps.update(before)
            norms |= set() if norm is None else {norm}
        start, last = min(steps & self.flows.computing), max(steps)
        for at in range(start, last):
            step = self.region.steps[at]
            sources = {definition(self.region, at, name) for name in loaded_by(step)}
            waits = any(source >= start and source in steps for source in sources)
            if at in norms:
                if waits:
                    return None
            elif waits:
                steps.add(at)
            elif not (self.is_inert(step) or self._is_pure(at)):
                return None
        needs = self.purity.needs([self.region.steps[at] for at in sorted(steps)])
        if needs is None or not all(map(self._is_pure, steps)):
            return None
        found = Slice(sorted(steps | norms), needs, sorted(norms))
        found.conditions = self.region.assumed(found.steps[0], last)
        self._find_readers(found, start)
        return found if self._can_put_off_norms(found) else None

    def _find_readers(self, found: Slice, start: int) -> None:
        """Sort the values that outside code reads into early views, which stay, and results."""
        last = found.steps[-1]
        for at in reversed(found.steps):
            early = at < start or at in found.norms
            for name in stored_by(self.region.steps[at]):
                if not early and definition(self.region, last + 1, name) != at:
                    continue
                uses = self.region.uses(at, name)
                inside = set(found.steps) - found.kept - set(found.norms)
                if uses and inside.issuperset(uses.positions):
                    found.conditions += uses.assumed
                elif early:
                    found.kept.add(at)
                else:
                    found.results.insert(0, name)

    def _can_put_off_norms(self, found: Slice) -> bool:
        if found.kept.intersection(found.norms):
            return False
        for at in range(min(found.norms, default=found.steps[-1]), found.steps[-1]):
            if at in found.norms:
                guards = self.norm_guards(at)
            elif self.is_inert(self.region.steps[at]) or self._is_pure(at):
                continue
            else:
                guards = self.harmless_guards(at)
            if guards is None:
                return False
            found.norm_conditions += guards
        return True
