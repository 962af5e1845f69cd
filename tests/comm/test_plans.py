"""Eviction from the cache of plans (validated calls). Compiled code reads them through `index`, which owns none."""

import itertools
import sys

from shoal.comm import plans
from shoal.comm.plans import Plan, PlanCache


def test_no_indexed_plan_is_freed_wherever_another_thread_interrupts_an_eviction(monkeypatch):
    class TrackedPlan(Plan):
        def __del__(self):
            if any(entry.plan == id(self) for entry in cache.index[:4]):  # the keys are 1 to 3
                dangling_keys.append(int(self))

    def cache_and_index_plan(key):
        cache.cache_plan(key, TrackedPlan(b"%d" % key))
        if key in cache:
            cache.index[key].key, cache.index[key].plan = key, id(cache[key])  # as the kernels' `find_plan` does

    def simulate_thread_switch(frame, event, _):
        if frame.f_code.co_filename != plans.__file__:
            return None
        if event == "line" and next(line_indices) == switch_index:
            cache_and_index_plan(3)
        return simulate_thread_switch

    monkeypatch.setattr(plans, "MAX_PLANS", 1)
    dangling_keys, previous_trace = [], sys.gettrace()
    for switch_index in range(15):  # noqa: B007 (the index of the executed line before which the threads switch)
        cache, line_indices = PlanCache(), itertools.count()
        cache_and_index_plan(1)
        sys.settrace(simulate_thread_switch)
        try:
            cache_and_index_plan(2)
        finally:
            sys.settrace(previous_trace)
    assert dangling_keys == []
