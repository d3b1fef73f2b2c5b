"""A traced function gives what the real one would, for any sizes that pass its guards."""

import functools
import itertools
import math

import pytest

from fusedopt.runtime.replay.plan import ceil_div, next_power_of_2
from fusedopt.runtime.replay.sizes import Size, SizeTrace

pytestmark = pytest.mark.cpu_only


@functools.cache
def cached(a):
    return (a,)


# With whether one trace must serve most other sizes.
FUNCTIONS = {
    "arithmetic": (lambda a, b: ceil_div(a * b, 4) - -a % 3 + (b << 2), True),
    "product": (lambda a, b: math.prod((a, b, 2)), True),
    "least": (lambda a, b: min(a, 100) + max(b, 2), True),
    "clamped power": (lambda a, b: next_power_of_2(min(a, 2)) * b, True),
    "isinstance": (lambda a, b: a if isinstance(a, int) else b, True),
    "truth": (lambda a, b: (a - 7 and b) or a, True),
    "divisor": (lambda a, b: a // (b - 3) if b != 3 else 0, True),
    "order": (lambda a, b: sorted((a, b))[0] + abs(a - b), False),
    "shapes": (lambda a, b: a if (a, 6) == (b, b) else b, False),
    "power": (lambda a, b: next_power_of_2(a) + b**2, False),
    "gcd": (lambda a, b: math.gcd(a, 8) + b, False),
    "range": (lambda a, b: sum(range(a)) + len([0] * b), False),
    "set": (lambda a, b: len({a, b, 9}) * b, False),
    "float": (lambda a, b: int(a * 0.5 + 30 / b) + (a > 7.5), False),
    "text": (lambda a, b: len(f"{a}") + len(str(b)), False),
    "cache": (lambda a, b: cached(a)[0] + b, False),
}
SIZES = list(itertools.product(range(1, 14), repeat=2))


def traced(function, sizes):
    trace = SizeTrace()
    result = function(*(trace.input(size, varies=True) for size in sizes))
    trace.thread = None
    resize = trace.function([result] if type(result) is Size else [])
    return lambda *sizes: None if (found := resize(*sizes)) is None else (*found, result)[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_is_right_wherever_its_guards_hold(name):
    function, is_general = FUNCTIONS[name]
    for at in [(12, 10), (7, 3), (6, 6), (9, 1)]:
        resize = traced(function, at)
        served = [sizes for sizes in SIZES if resize(*sizes) is not None]
        assert at in served
        assert [resize(*sizes) for sizes in served] == [function(*sizes) for sizes in served]
        if is_general and at == (12, 10):
            assert len(served) > len(SIZES) // 2


def test_a_traced_size_does_not_leak_through_a_cache():
    traced(lambda a: cached(a)[0], [1001])
    assert type(cached(1001)[0]) is int
