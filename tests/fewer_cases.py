"""`pytest -p tests.fewer_cases` runs every test, on the same third of its cases each time.

A case is what the test's own `parametrize` marks vary, and most compile kernels of their own. A
case that is kept runs on every back end, and with all that its fixtures vary.
"""

import math
import random
from collections import defaultdict

import pytest

SHARE = 1 / 3


def case_of(item):
    """The identities of its parameters, which may be unhashable. Fixtures' variants share them."""
    names = []
    for mark in item.iter_markers("parametrize"):
        given = mark.args[0]
        names += given.replace(",", " ").split() if isinstance(given, str) else given
    return tuple(id(item.callspec.params[name]) for name in names if "backend" not in name)


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        if not (item.get_closest_marker("every_case") or item.get_closest_marker("every_card")):
            tests[item.nodeid.partition("[")[0]][case_of(item)].append(item)
    dropped = set()
    for name, by_case in tests.items():
        # Every third would always meet the same value of a parameter that has three.
        cases = random.Random(name).sample(list(by_case.values()), len(by_case))
        dropped.update(*cases[math.ceil(SHARE * len(cases)) :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
