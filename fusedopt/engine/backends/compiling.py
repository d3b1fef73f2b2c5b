"""Launches whose code compiles in the background, so that a plan's new kernels go side by side."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from fusedopt.engine.tables import Launcher
from fusedopt.runtime import build

_start = functools.cache(build.in_background)


class Compiling:
    """Starts `load(*key)`, which must be cached. `bind` makes a launch of its result."""

    def __init__(
        self, bind: Callable[[Any], Launcher], load: Callable[..., Any], *key: Hashable
    ) -> None:
        self.bind, self.load, self.key = bind, load, key
        _start(load, *key)

    def launcher(self) -> Launcher:
        """Wait for the code. A failure is not cached, so it happens again here, and raises."""
        return self.bind(self.load(*self.key))
