"""A pytest plugin that runs the tests of each shared server together, and stops it after them, to bound memory.

`make test` has two workers. Each takes the next group: the tests of some servers, or else the rest of one module.
One starts on the large servers, the largest first. The other meanwhile has the modules that start no server.
"""

import ctypes
import gc
from statistics import fmean

import pytest

# Each fixture's group. A test that needs two servers runs between them, so such servers are neighbours.
# The four largest are one group, so that two workers never hold them at once.
GROUPS = dict.fromkeys(("drawing", "cascade", "omni", "cloning"), "large")
GROUPS |= {
    "qwen25": "filming",  # early, since it is too large to run beside the launches
    "filming": "filming",
    "dreamid": "filming",
    "bagel": "bagel",
    "mammoth": "bagel",
    "mimo": "bagel",
    "ming_flash": "bagel",
    "cosy": "flows",
}
GROUPS |= dict.fromkeys(("voxcpm2", "ming", "omnivoice", "fish", "voxtral"), "flows")
# Modules whose own servers are as large.
MODULE_GROUPS = {"distributed.test_dit_ranks": "large"}
MODULE_GROUPS |= dict.fromkeys(
    ("launch.test_serve", "launch.test_launch", "launch.test_released_repository"), "launches"
)
SERVING_GROUPS = {
    *("launches", "client.test_offline", "gateway.test_sample_rates"),
    *("families.test_hunyuan_image", "families.test_plugin", "families.test_remote_llm", "gateway.test_faults"),
}
NAMING_A_SERVER = ("server", "reference_encoder")  # parameters whose value is a fixture's name

running = {}


def servers_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    names = [*item.fixturenames, *map(parameters.get, NAMING_A_SERVER)]
    return [name for name in GROUPS if name in names]


def group_of(item):
    module = f"{item.path.parent.name}.{item.path.stem}"
    return next(map(GROUPS.get, servers_of(item)), MODULE_GROUPS.get(module, module))


def place_of(item):
    """Of the groups that start their own servers the longest is first, so that both workers end together."""
    group = group_of(item)
    among_servers = fmean([*map([*GROUPS].index, servers_of(item))] or [-1])
    return group != "large", group in SERVING_GROUPS, group != "launches", among_servers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=place_of)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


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
