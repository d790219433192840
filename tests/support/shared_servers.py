"""A pytest plugin that runs the tests of each shared server together, and stops it after them, to bound memory.

`make test` has two workers. Each takes a group at a time: the tests of some servers, or else the rest of one module.
"""

import ctypes
import gc
from statistics import fmean

import pytest

# Each fixture's group. A test that needs two servers runs between them, so such servers are neighbours.
# The four largest are one group, so that two workers never hold them at once.
GROUPS = {"cloning": "speech", "omni": "speech", "cascade": "speech", "drawing": "speech", "filming": "images"}
GROUPS |= {"cosy": "cosy", "qwen25": "qwen25"}
LARGE_MODULES = {"test_dit_ranks": "speech"}  # their own servers are as large
NAMING_A_SERVER = ("server", "reference_encoder")  # parameters whose value is a fixture's name

running = {}


def servers_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    names = [*item.fixturenames, *map(parameters.get, NAMING_A_SERVER)]
    return [name for name in GROUPS if name in names]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: fmean([*map([*GROUPS].index, servers_of(item))] or [len(GROUPS)]))
    for item in items:
        groups = [GROUPS[name] for name in servers_of(item)]
        groups += filter(None, [LARGE_MODULES.get(item.path.stem)])
        item.add_marker(pytest.mark.xdist_group(groups[0] if groups else f"{item.path.parent.name}.{item.path.stem}"))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    server = yield
    if fixturedef.argname in GROUPS and fixturedef.scope == "session":
        running[fixturedef.argname] = fixturedef, request
    return server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    yield
    for name in running.keys() - set(servers_of(nextitem) if nextitem else ()):
        fixturedef, request = running.pop(name)
        fixturedef.finish(request)
    if nextitem and nextitem.path != item.path:  # a module's models would otherwise stay in the heap
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
