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
from fusedopt.fusion.patterns import casts, links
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

    def _extend_chain(self, head: Link, *kinds: str) -> Chain:
        """The longest safe chain from `head` whose further links have these kinds, in order."""
        chain, trial, wanted = [head], [head], list(kinds)
        while link := links.only_reader(self.scope, self.region, trial[-1]):
            trial = [*trial, link]
            if self.region.steps[link.at] in self.edits.steps:
                break
            if link.kind != "identity":
                if link.kind not in wanted or self._deferral_guards(trial) is None:
                    break
                if link.layer.upcasts:  # under autocast it returns fp32, which a norm may not
                    break
                chain, wanted = trial, wanted[wanted.index(link.kind) + 1 :]
        return chain

    def _between(self, chain: Sequence[Link]) -> list[ast.stmt]:
        """The statements that are not the chain's own, but run between its first and last link."""
        own = {link.at for link in chain}
        steps = [self.region.steps[at] for at in range(min(own), max(own)) if at not in own]
        return [step for step in steps if not dataflow.is_inert(step)]

    def _deferral_guards(self, chain: Chain) -> list[ast.expr] | None:
        """The guards under which deferring the chain is safe. None if it never is.

        The fused call runs at the last link, and out of place. So nothing may change the chain's
        operands before then, or depend on a write that an in-place link would have made.
        """
        head, between = chain[0], self._between(chain)
        if any(map(dataflow.may_exit, between)) or any(map(self._reaches_self, between)):
            return None
        if between and self._may_call_norm(head, between):
            return None
        # Our backward reads a ReLU's input. torch's does not, so callers are free to overwrite it.
        conditions, needs_unaliased = [], bool(between) or head.layer.label == "relu"
        for link in chain:  # up to the first link that is sure to make a new tensor
            needs_unaliased |= link.in_place
            if link.module and "inplace" in vars(link.module.value):
                conditions.append(expression("not {}.inplace", link.module.code))
            if link.kind not in ("identity", "dropout"):
                break
        # No statement may come between an add or a dropout and the fused call. It could write to
        # the residual, or draw random numbers in another order than when the chain is off.
        waiting = [link for link in chain if link.kind in ("add", "dropout")]
        if waiting and self._between(chain[chain.index(waiting[0]) :]):
            return None
        if needs_unaliased:
            return links.unaliased_guards(self.scope, self.region, head)
        return conditions

    def _reaches_self(self, step: ast.stmt) -> bool:
        """Whether a step could change a setting that the flag was chosen by."""
        nodes = dataflow.nodes_in(step)
        children = [
            n for n in nodes if isinstance(n, ast.Attribute) and not self.scope.is_helper(n)
        ]
        mentions = [dataflow.name_of(node) for node in nodes].count("self")
        return mentions > [dataflow.name_of(node.value) for node in children].count("self")

    def _may_call_norm(self, head: Link, between: list[ast.stmt]) -> bool:
        """Whether these statements might call the same norm, and update its statistics first."""
        if head.kind != "channel_norm":
            return False
        if head.module is None:
            return True
        norm, root = head.module.value, self.scope.module
        mentioned = (self.scope.find(node) for step in between for node in dataflow.nodes_in(step))
        others = [f.value for f in mentioned if f and isinstance(f.value, nn.Module)]
        places = sum(module is norm for _, module in root.named_modules(remove_duplicate=False))
        return places > 1 or any(norm in other.modules() for other in others if other is not root)

    def _can_downcast(self, last: Link) -> ast.expr | None:
        """An expression for whether only matmuls will read the result. None if they never do."""
        readers = casts.matmul_readers(self.scope, self.region, last.at, last.target)
        return all_of(readers.conditions) if readers and readers.matmuls else None

    def _new_flag(self, chain: Chain, downcast: ast.expr | None) -> str:
        names = [link.layer.label for link in chain if link.kind != "identity"]
        return self.edits.new_flag(" + ".join(names + ["cast"] * bool(downcast)))

    def _emit(
        self, chain: Chain, flag: str, code: dict[int, Statements], deferral: list[ast.expr] | None
    ) -> None:
        """Add the chain's edits. The first link evaluates the guards and sets the flag.

        `code` replaces the steps at its positions. The other links pass their operand on.
        """
        head = chain[0]
        ready = guards.can_fuse if head.kind == "channel_norm" else guards.can_fuse_in_eager
        conditions = [call(ready, variable(head.operand))]
        conditions += self.region.assumed(head.at, chain[-1].at)
        conditions += [condition for link in chain for condition in link.conditions]
        decision = assign(flag, all_of(conditions + (deferral or [])))
        for link in chain:
            if link.layer is links.UNPACKING:
                continue
            lines = code.get(link.at) or assign(link.target, link.call or variable(link.operand))
            otherwise = None
            if link.kind == "dropout":
                lines = assign(f"{flag}p", call(references.active_p, *link.other)) + lines
                otherwise = self._unfused_dropout(link)
            elif link.kind == "channel_norm" and link.unpatched:
                otherwise = self._unfused_norm(link, link.unpatched)
            edit = Edit(variable(flag), lines, decision if link is head else (), otherwise)
            self.edits.steps[self.region.steps[link.at]] = edit

    def _unfused_dropout(self, link: Link) -> Edit | None:
        """While the chain is off, its dropout must still draw the chain's mask.

        A hook may turn a chain off in a forward pass and be gone when a checkpoint repeats that.
        """
        if link.module:
            self.scope.dropouts.append(link.module.value)
            return None
        assert link.unpatched is not None
        x = variable(link.operand)
        test = all_of([call(guards.uses_dropout_kernel, x), link.unpatched])
        return Edit(test, assign(link.target, call(calls.dropout, x, *link.other, link.in_place)))

    def _unfused_norm(self, link: Link, unpatched: ast.expr) -> Edit:
        """While the chain is off, a functional norm must still give the chain's layout."""
        given = syntax.arguments_of(self.region.steps[link.at].value)
        test = all_of([call(guards.uses_channel_norm_kernel, variable(link.operand)), unpatched])
        return Edit(test, assign(link.target, call(getattr(functional, link.layer.label), *given)))

    def _channel_norm(self, head: Link) -> None:
        chain = self._extend_chain(head, "add", "activation", "dropout")
        # Backward would read the residual, which torch leaves callers free to overwrite.
        if _first(chain, "add") and _activation(chain) not in ("relu", "leaky_relu"):
            chain = self._extend_chain(head, "add", "dropout")
        last, add = chain[-1], _first(chain, "add")
        # Of the channel norms, only group norm returns fp32 under autocast.
        downcast = self._can_downcast(last) if head.layer.label == "group_norm" else None
        if len(chain) == 1 and not downcast and head.module:
            return
        flag = self._new_flag(chain, downcast)
        code: dict[int, Statements] = {link.at: () for link in chain}
        norm: tuple[Any, Any]
        if head.module:
            norm = functional.apply_channel_norm, head.module.code
        else:
            given = syntax.arguments_of(self.region.steps[head.at].value)
            function = getattr(functional, head.layer.label)
            code[head.at] += assign(f"{flag}n", call(calls.arguments, function, *given))
            norm = calls.apply_function, variable(f"{flag}n")
        options = [_activation(chain), _dropout_p(chain, flag), downcast or False]
        if add:
            code[add.at] += assign(f"{flag}r", add.other[0])
            options += [variable(f"{flag}r"), add.other[1]]
        fused = call(calls.channel_norm, *norm, variable(last.operand), *options)
        for link in chain:
            code[link.at] += assign(link.target, fused if link is last else variable(link.operand))
        code[last.at] += assign(f"{flag}r", None) if add else ()
        self._emit(chain, flag, code, self._deferral_guards(chain))

    def _row_norm(self, head: Link) -> None:
        assert head.module is not None
        chain = self._extend_chain(head, "activation")
        last, downcast = chain[-1], self._can_downcast(chain[-1])
        if len(chain) > 1 or downcast:
            given = head.module.code, variable(last.operand), _activation(chain), downcast or False
            code = {last.at: assign(last.target, call(calls.row_norm, head.layer.style, *given))}
            self._emit(chain, self._new_flag(chain, downcast), code, self._deferral_guards(chain))

    def _norm_after(self, add: Link) -> Link | None:
        """The row norm that reads the sum before anything else is done."""
        names, skipped = {add.target}, []
        for at in range(add.at + 1, len(self.region.steps)):
            step = self.region.steps[at]
            argument = dataflow.optional_argument(self.scope.source, step)
            if argument and not step.orelse:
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
        """Fuse `[dropout +] add + norm`, and return whether there is such a chain.

        Other steps may read the sum, so the fused call runs at the add and gives both results. The
        norm's step then only picks up the second.
        """
        front = self._extend_chain(head, "add") if head.kind == "dropout" else [head]
        add, deferral = front[-1], self._deferral_guards(front)
        norm = self._norm_after(add) if add.kind == "add" else None
        if norm is None or norm.module is None or deferral is None:
            return False
        back = self._extend_chain(norm, "activation")
        back = [norm] if self._between(back) else back
        downcast = self._can_downcast(back[-1])
        flag = self._new_flag(front + back, downcast)
        fused = call(
            calls.add_row_norm,
            *(norm.layer.style, norm.module.code, variable(add.operand), _activation(back)),
            *(_dropout_p(front, flag), downcast or False, *add.other),
        )
        normed = f"{flag}y"
        code = {
            add.at: syntax.statements("{}, {} = {}", variable(normed), variable(add.target), fused),
            norm.at: assign(norm.target, variable(normed)) + assign(normed, None),
        }
        self._emit(front + back, flag, code, deferral)
        return True

    def _elementwise(self, head: Link) -> None:
        activates = head.kind == "activation"
        chain = self._extend_chain(head, "multiply") if activates else [head]
        if len(chain) == 1:
            chain = self._extend_chain(head, *["dropout"] * activates, "add")
        last, deferral = chain[-1], self._deferral_guards(chain)
        downcast = self._can_downcast(last) if head.layer.upcasts else None
        if deferral is None or (len(chain) == 1 and not downcast):
            return
        flag, x = self._new_flag(chain, downcast), variable(last.operand)
        if head.layer.upcasts:
            x = expression("{} if {} else {}", x, downcast or False, call(calls.upcast, x))
        if last.kind == "multiply":
            fused = call(calls.gated, x, _activation(chain), *last.other)
        else:
            other = last.other if last.kind == "add" else ()
            fused = call(calls.elementwise, x, _activation(chain), _dropout_p(chain, flag), *other)
        self._emit(chain, flag, {last.at: assign(last.target, fused)}, deferral)
