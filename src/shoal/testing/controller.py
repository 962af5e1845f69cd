"""Running the tests that have a `ranks` marker. The controller, pytest's own process, sends them to pools of ranks."""

import math
import sys
from contextlib import suppress
from importlib import import_module
from itertools import pairwise

import pytest

from shoal.core.platform_support import check_platform
from shoal.launch.environment import create_rank_environments, create_single_host_placement
from shoal.launch.shim_environment import get_pmi_variables, get_shim_variables
from shoal.testing.marker import MarkerError, get_rank_count
from shoal.testing.process_starters import ForkServer
from shoal.testing.reports import create_report
from shoal.testing.session_pool import SessionPool
from shoal.transport.system.topology import count_usable_cores


class Controller:
    """Keeps one `SessionPool` for each rank count, from the first test with that count until the last has run."""

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._fork_server: ForkServer | None = None
        self._pools: dict[int, SessionPool] = {}
        self._items_by_rank_count: dict[int, list[pytest.Item]] = {}
        for item in session.items:
            with suppress(MarkerError):
                if rank_count := get_rank_count(item):
                    self._items_by_rank_count.setdefault(rank_count, []).append(item)
        self._next_items = dict(pair for items in self._items_by_rank_count.values() for pair in pairwise(items))

    def run_test(self, item: pytest.Item, next_item: pytest.Item | None) -> None:
        """Run `item` on its ranks, and pass the reports to pytest. `next_item` is the next test, marked or not."""
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        interruptions = pytest.exit.Exception, KeyboardInterrupt
        call = pytest.CallInfo.from_call(lambda: self._run_on_ranks(item), "call", reraise=interruptions)
        if call.excinfo:  # such as an invalid marker
            reports = [create_report(item, "setup"), create_report(item, "call", call.excinfo.exconly(tryshort=True))]
            reports.append(create_report(item, "teardown"))
        else:
            reports = call.result
        # pytest kept the fixtures that the previous local test shares with `item`. Tear down those no longer needed.
        setup_state = self._session._setupstate
        teardown = pytest.CallInfo.from_call(lambda: setup_state.teardown_exact(next_item), "teardown", interruptions)
        if teardown.excinfo and not reports[-1].failed:
            reports[-1] = pytest.TestReport.from_item_and_call(item, teardown)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        if self._fork_server:
            self._fork_server.close()

    def _run_on_ranks(self, item: pytest.Item) -> list[pytest.TestReport]:
        check_platform()
        rank_count = get_rank_count(item)
        next_item = self._next_items.get(item)  # the next test with the same rank count
        pool = self._pools.pop(rank_count, None) or self._start_pool(rank_count)
        try:
            return pool.run_test(item, next_item)
        finally:
            if next_item and pool.is_reusable:
                self._pools[rank_count] = pool
            else:
                pool.close()

    def _start_pool(self, rank_count: int) -> SessionPool:
        # Libraries read OMP_NUM_THREADS once, in the process that forks every pool, so all pools share one count.
        thread_count = max(1, count_usable_cores() // max(self._items_by_rank_count))
        environments = create_rank_environments(create_single_host_placement(rank_count), rank_count, thread_count)
        for rank, environment in enumerate(environments):
            environment |= get_pmi_variables(rank, rank_count)
            environment |= get_shim_variables(environment)
        if not self._fork_server:
            module_names = self._list_modules_to_preload()
            self._fork_server = ForkServer(
                lambda: _preload_modules(module_names),
                environments[0],
                self._config.invocation_params.dir,
                timeout_seconds=math.inf,
            )
        test_files = list(dict.fromkeys(str(item.path) for item in self._items_by_rank_count[rank_count]))
        return SessionPool(self._config, self._fork_server, test_files, environments)

    def _list_modules_to_preload(self) -> list[str]:
        module_names = ["shoal.numpy.init", "shoal.testing.rank_session"]
        items = (item for items in self._items_by_rank_count.values() for item in items)
        if "torch" in sys.modules or any("process_group" in getattr(item, "fixturenames", ()) for item in items):
            module_names += ["torch.distributed", "torch._dynamo"]  # DDP and the optimizers import `_dynamo`
        return module_names


def _preload_modules(module_names: list[str]) -> None:
    from shoal.kernels import native

    native.load_entry_points()
    for name in module_names:
        with suppress(ImportError):  # a test that needs the module reports the error
            import_module(name)
