"""The pytest plugin: the `ranks` marker, and the `world` and `process_group` fixtures.

pytest imports this module in every run, so it imports the rest of shoal only once a test uses the marker.
"""

import ast
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from shoal.testing import RANK_SESSION_PLUGIN_NAME
from shoal.testing.marker import RANK_COUNT_PARAMETER, MarkerError, parse_rank_counts

if TYPE_CHECKING:
    from shoal.numpy.group import Group
    from shoal.testing.controller import Controller
    from shoal.testing.rank_session import RankSession

_CONTROLLER_KEY: pytest.StashKey["Controller"] = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(*counts): run the test on that many shoal ranks, once for each count")


def pytest_collectstart(collector: pytest.Collector) -> None:
    """If a module uses the marker, install shoal's mpi4py shim in pytest's own process too, with a world size of 1."""
    if isinstance(collector, pytest.Module) and _uses_marker(collector.path.read_bytes()):
        from shoal.launch.shim_environment import install_shim_in_process
        from shoal.runtime.real_mpi4py import SHIM_DIRECTORY

        if SHIM_DIRECTORY not in sys.path:
            install_shim_in_process()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    try:
        rank_counts = parse_rank_counts(metafunc.definition)
    except MarkerError:
        return  # the test reports the error when it runs
    if len(rank_counts) > 1:
        metafunc.fixturenames.append(RANK_COUNT_PARAMETER)
        metafunc.parametrize(RANK_COUNT_PARAMETER, rank_counts, ids=[f"ranks={count}" for count in rank_counts])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    stash = item.config.stash
    if not _is_sent_to_ranks(item):
        return None
    if _CONTROLLER_KEY not in stash:
        from shoal.testing.controller import Controller

        stash[_CONTROLLER_KEY] = Controller(item.session)
    stash[_CONTROLLER_KEY].run_test(item, nextitem)
    return True


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_set_timer(item: pytest.Item) -> bool | None:
    """Leave pytest-timeout's timer to the ranks, so that it does not include the time that they take to start."""
    return True if _is_sent_to_ranks(item) else None


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """End the ranks' pytest sessions first, so that this process's cache and report files overwrite theirs."""
    if controller := session.config.stash.get(_CONTROLLER_KEY, None):
        controller.close()


@pytest.fixture(scope="session")
def world(request: pytest.FixtureRequest) -> "Group":
    """The `shoal.Group` of all the ranks of a test that has `@pytest.mark.ranks`."""
    return _get_rank_session(request).world


@pytest.fixture
def process_group(request: pytest.FixtureRequest) -> Iterator[Any]:
    """torch's default process group, with the shoal backend, on all the ranks of a test with `@pytest.mark.ranks`."""
    session = _get_rank_session(request)
    import torch.distributed as dist

    store = dist.FileStore(f"{session.test_directory}.store")
    dist.init_process_group("shoal", store=store, rank=session.world.rank, world_size=session.world.size)
    yield dist.group.WORLD
    if dist.is_initialized():
        dist.destroy_process_group()


def _is_sent_to_ranks(item: pytest.Item) -> bool:
    """Return whether `item` has the `ranks` marker, and this is pytest's own process instead of a rank."""
    return bool(item.get_closest_marker("ranks")) and not item.config.pluginmanager.has_plugin(RANK_SESSION_PLUGIN_NAME)


def _get_rank_session(request: pytest.FixtureRequest) -> "RankSession":
    session: RankSession | None = request.config.pluginmanager.get_plugin(RANK_SESSION_PLUGIN_NAME)
    if not session:
        message = f"the fixture {request.fixturename!r} needs a test that runs on ranks: add @pytest.mark.ranks(2)"
        pytest.fail(message, pytrace=False)
    return session


def _uses_marker(source: bytes) -> bool:
    """Return whether the Python `source` has the expression `mark.ranks` outside its strings and comments."""
    if b"mark.ranks" not in source:
        return False
    try:
        attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    except SyntaxError:
        return False  # pytest reports the error
    return any(node.attr == "ranks" and ast.unparse(node.value).endswith("mark") for node in attributes)
