"""The chains that are fused, and the code that stands in for each.

While a chain's flag is set, its steps hand their operand on untouched, and one of them makes the
fused call. Otherwise the original statements run, in their original order.
"""

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from fusedopt.fusion.analysis import dataflow, syntax
from fusedopt.fusion.analysis.rewriting import Edit, Edits
from fusedopt.fusion.analysis.scope import Scope
from fusedopt.fusion.analysis.syntax import Statements, all_of, assign, call, expression, variable
from fusedopt.fusion.patterns import links, narrowing
from fusedopt.fusion.patterns.links import Link
from fusedopt.fusion.runtime import calls, guards
from fusedopt.nn import functional
from fusedopt.nn.core import references

Chain = list[Link]


def _first(chain: Chain, kind: str) -> Link | None:
    return next((link for link in chain if link.kind == kind), None)


def _activation(chain: Chain) -> str | None:
    link = _first(chain, "activation")
    return link.layer.label if link else None


def _dropout_p(chain: Chain, flag: str) -> Any:
    return variable(f"{flag}p") if _first(chain, "dropout") else 0.0


class Chains:
    """Finds the chains of one region, and adds their edits."""

    def __init__(self, scope: Scope, region: dataflow.Region, edits: Edits) -> None:
        self.scope, self.region, self.edits = scope, region, edits

    def start(self, head: Link) -> None:
        """Fuse the longest chain that begins with this link, if there is one worth fusing."""
        if head.kind == "channel_norm":
            self._channel_norm(head)
        elif head.kind == "row_norm":
            self._row_norm(head)
        elif head.kind in ("dropout", "add") and self._add_row_norm(head):
            pass
        elif head.kind in ("activation", "dropout"):
            self._elementwise(head)

    def _grown(self, head: Link, *kinds: str) -> Chain:
        """The head and as many of these kinds as follow it, in order."""
        chain, trial, wanted = [head], [head], list(kinds)
        while link := links.only_reader(self.scope, self.region, trial[-1]):
            trial = [*trial, link]
            if self.region.steps[link.at] in self.edits.steps:
                break
            if link.kind != "identity":
                if link.kind not in wanted or self._safety(trial) is None:
                    break
                if link.layer.widens:  # its result under autocast is fp32, and a norm's may not be
                    break
                chain, wanted = trial, wanted[wanted.index(link.kind) + 1 :]
        return chain

    def _between(self, chain: Sequence[Link]) -> list[ast.stmt]:
        """Other work that runs while the chain's operand waits."""
        own = {link.at for link in chain}
        steps = [self.region.steps[at] for at in range(min(own), max(own)) if at not in own]
        return [step for step in steps if not dataflow.is_inert(step)]

    def _safety(self, chain: Chain) -> list[ast.expr] | None:
        """When nobody can tell that the chain runs late and out of place. None if they can."""
        head, between = chain[0], self._between(chain)
        if any(map(dataflow.may_exit, between)) or any(map(self._reaches_self, between)):
            return None
        if between and self._shared(head, between):
            return None
        # Our backward reads a ReLU's input. torch's does not, so callers are free to overwrite it.
        conditions, private = [], bool(between) or head.layer.label == "relu"
        for link in chain:  # up to the first link that is sure to make a new tensor
            private |= link.in_place
            if link.module and "inplace" in vars(link.module.value):
                conditions.append(expression("not {}.inplace", link.module.code))
            if link.kind not in ("identity", "dropout"):
                break
        # A residual waits too, from its add to the end, and others may hold it. A dropout that
        # waited would draw its mask at another point than when the chain is off.
        waiting = [link for link in chain if link.kind in ("add", "dropout")]
        if waiting and self._between(chain[chain.index(waiting[0]) :]):
            return None
        return links.privacy(self.scope, self.region, head) if private else conditions

    def _reaches_self(self, step: ast.stmt) -> bool:
        """Whether a step could change a setting that the flag was chosen by."""
        nodes = dataflow.nodes_in(step)
        children = [
            n for n in nodes if isinstance(n, ast.Attribute) and not self.scope.is_helper(n)
        ]
        mentions = [dataflow.name_of(node) for node in nodes].count("self")
        return mentions > [dataflow.name_of(node.value) for node in children].count("self")

    def _shared(self, head: Link, between: list[ast.stmt]) -> bool:
        """Whether that other work might call the head too, and so update its statistics first."""
        if head.kind != "channel_norm":
            return False
        if head.module is None:
            return True
        norm, root = head.module.value, self.scope.module
        mentioned = (self.scope.find(node) for step in between for node in dataflow.nodes_in(step))
        others = [f.value for f in mentioned if f and isinstance(f.value, nn.Module)]
        places = sum(module is norm for _, module in root.named_modules(remove_duplicate=False))
        return places > 1 or any(norm in other.modules() for other in others if other is not root)

    def _narrow(self, last: Link) -> ast.expr | None:
        """An expression for whether only matmuls will read the result. None if they never do."""
        readers = narrowing.matmul_readers(self.scope, self.region, last.at, last.target)
        return all_of(readers.conditions) if readers and readers.matmuls else None

    def _new_flag(self, chain: Chain, narrow: ast.expr | None) -> str:
        names = [link.layer.label for link in chain if link.kind != "identity"]
        return self.edits.new_flag(" + ".join(names + ["cast"] * bool(narrow)))

    def _emit(
        self, chain: Chain, flag: str, code: dict[int, Statements], safety: list[ast.expr] | None
    ) -> None:
        """`code` replaces the steps at these positions. The others hand their operand on."""
        head = chain[0]
        ready = guards.ready if head.kind == "channel_norm" else guards.ready_in_eager
        conditions = [call(ready, variable(head.operand))]
        conditions += self.region.assumed(head.at, chain[-1].at)
        conditions += [condition for link in chain for condition in link.conditions]
        decision = assign(flag, all_of(conditions + (safety or [])))
        for link in chain:
            if link.layer is links.UNPACKING:
                continue
            lines = code.get(link.at) or assign(link.target, link.call or variable(link.operand))
            otherwise = None
            if link.kind == "dropout":
                lines = assign(f"{flag}p", call(references.active_p, *link.other)) + lines
                otherwise = self._dropout_alone(link)
            elif link.kind == "channel_norm" and link.unpatched:
                otherwise = self._norm_alone(link, link.unpatched)
            edit = Edit(variable(flag), lines, decision if link is head else (), otherwise)
            self.edits.steps[self.region.steps[link.at]] = edit

    def _dropout_alone(self, link: Link) -> Edit | None:
        """While the chain is off, its dropout must still draw the chain's mask.

        A hook may turn a chain off in a forward pass and be gone when a checkpoint repeats that.
        """
        if link.module:
            self.scope.dropouts.append(link.module.value)
            return None
        assert link.unpatched is not None
        x = variable(link.operand)
        test = all_of([call(guards.draws_own_masks, x), link.unpatched])
        return Edit(test, assign(link.target, call(calls.dropout, x, *link.other, link.in_place)))

    def _norm_alone(self, link: Link, unpatched: ast.expr) -> Edit:
        """While the chain is off, a functional norm must still give the chain's layout."""
        given = syntax.arguments_of(self.region.steps[link.at].value)
        test = all_of([call(guards.keeps_own_layout, variable(link.operand)), unpatched])
        return Edit(test, assign(link.target, call(getattr(functional, link.layer.label), *given)))

    def _channel_norm(self, head: Link) -> None:
        chain = self._grown(head, "add", "activation", "dropout")
        # Backward would read the residual, which torch leaves callers free to overwrite.
        if _first(chain, "add") and _activation(chain) not in ("relu", "leaky_relu"):
            chain = self._grown(head, "add", "dropout")
        last, add = chain[-1], _first(chain, "add")
        # Only a group norm's result is wider than its input under autocast.
        narrow = self._narrow(last) if head.layer.label == "group_norm" else None
        if len(chain) == 1 and not narrow and head.module:
            return
        flag = self._new_flag(chain, narrow)
        code: dict[int, Statements] = {link.at: () for link in chain}
        norm: tuple[Any, Any]
        if head.module:
            norm = functional.apply_channel_norm, head.module.code
        else:
            given = syntax.arguments_of(self.region.steps[head.at].value)
            function = getattr(functional, head.layer.label)
            code[head.at] += assign(f"{flag}n", call(calls.arguments, function, *given))
            norm = calls.apply_function, variable(f"{flag}n")
        options = [_activation(chain), _dropout_p(chain, flag), narrow or False]
        if add:
            code[add.at] += assign(f"{flag}r", add.other[0])
            options += [variable(f"{flag}r"), add.other[1]]
        fused = call(calls.channel_norm, *norm, variable(last.operand), *options)
        for link in chain:
            code[link.at] += assign(link.target, fused if link is last else variable(link.operand))
        code[last.at] += assign(f"{flag}r", None) if add else ()
        self._emit(chain, flag, code, self._safety(chain))

    def _row_norm(self, head: Link) -> None:
        assert head.module is not None
        chain = self._grown(head, "activation")
        last, narrow = chain[-1], self._narrow(chain[-1])
        if len(chain) > 1 or narrow:
            given = head.module.code, variable(last.operand), _activation(chain), narrow or False
            code = {last.at: assign(last.target, call(calls.row_norm, head.layer.style, *given))}
            self._emit(chain, self._new_flag(chain, narrow), code, self._safety(chain))

    def _norm_after(self, add: Link) -> Link | None:
        """The row norm that reads the sum before anything else is done."""
        names, skipped = {add.target}, []
        for at in range(add.at + 1, len(self.region.steps)):
            step = self.region.steps[at]
            if (argument := dataflow.optional(self.scope.source, step)) and not step.orelse:
                skipped.append(syntax.same(variable(argument), None))  # such as cross-attention
            elif not dataflow.is_inert(step):
                link = links.link_at(self.scope, self.region, at)
                if link is None or link.kind != "row_norm" or link.operand not in names:
                    return None
                return replace(link, conditions=skipped + link.conditions)
            elif target := dataflow.target_of(step):
                aliases = dataflow.name_of(step.value) in names
                names = names | {target} if aliases else names - {target}
        return None

    def _add_row_norm(self, head: Link) -> bool:
        """The sum may have other readers, so the add makes both results and the norm collects."""
        front = self._grown(head, "add") if head.kind == "dropout" else [head]
        add, safety = front[-1], self._safety(front)
        norm = self._norm_after(add) if add.kind == "add" else None
        if norm is None or norm.module is None or safety is None:
            return False
        back = self._grown(norm, "activation")
        back = [norm] if self._between(back) else back
        narrow = self._narrow(back[-1])
        flag = self._new_flag(front + back, narrow)
        fused = call(
            calls.add_row_norm,
            *(norm.layer.style, norm.module.code, variable(add.operand), _activation(back)),
            *(_dropout_p(front, flag), narrow or False, *add.other),
        )
        normed = f"{flag}y"
        code = {
            add.at: syntax.statements("{}, {} = {}", variable(normed), variable(add.target), fused),
            norm.at: assign(norm.target, variable(normed)) + assign(normed, None),
        }
        self._emit(front + back, flag, code, safety)
        return True

    def _elementwise(self, head: Link) -> None:
        activates = head.kind == "activation"
        chain = self._grown(head, "multiply") if activates else [head]
        if len(chain) == 1:
            chain = self._grown(head, *["dropout"] * activates, "add")
        last, safety = chain[-1], self._safety(chain)
        narrow = self._narrow(last) if head.layer.widens else None
        if safety is None or (len(chain) == 1 and not narrow):
            return
        flag, x = self._new_flag(chain, narrow), variable(last.operand)
        if head.layer.widens:
            x = expression("{} if {} else {}", x, narrow or False, call(calls.widened, x))
        if last.kind == "multiply":
            fused = call(calls.gated, x, _activation(chain), *last.other)
        else:
            other = last.other if last.kind == "add" else ()
            fused = call(calls.elementwise, x, _activation(chain), _dropout_p(chain, flag), *other)
        self._emit(chain, flag, {last.at: assign(last.target, fused)}, safety)
