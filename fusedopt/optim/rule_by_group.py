"""Two rules in one optimizer, of which a key of each group chooses one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fusedopt.optim.rule import Rule


class RuleByGroup(Rule):
    """Has the options and moments of both rules. A group without the key takes the one `on`.

    One step sends every group's numbers to the device in the same slots, so it renumbers those of
    the two rules, which therefore must serve no other optimizer.
    """

    def __init__(self, key: str, on: Rule, off: Rule) -> None:
        vars(self).update(vars(on))
        self.key, self.on, self.off = key, on, off
        self.options, self.moments = on.options | off.options, on.moments | off.moments
        self.switches = tuple(dict.fromkeys((key, *on.switches, *off.switches)))
        self.numbers = [name for name in self.options if name not in self.switches]
        numbers = {(h.key, h.item): h for h in (*on.hyperparameters, *off.hyperparameters)}
        self.hyperparameters = on.hyperparameters = off.hyperparameters = tuple(
            dataclasses.replace(number, slot=slot) for slot, number in enumerate(numbers.values())
        )

    def for_group(self, group: Mapping[str, Any]) -> Rule:
        return self.on if group.get(self.key, True) else self.off
