"""A restored set iterates, pops and grows in the order of the original."""

import ctypes
import gc
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recovery.replay import assert_recovers, create_graph

MEMBER_FACTORIES = {
    "integers": int,
    "colliding integers": lambda number: number << 10,
    "strings": str,
    "tuples": lambda number: (number / 2, None, frozenset([number, "a"])),
}


@pytest.mark.parametrize("create_member", MEMBER_FACTORIES.values(), ids=MEMBER_FACTORIES)
@pytest.mark.parametrize("operation_count", [2, 10, 300])
def test_a_set_has_the_same_order_after_insertions_removals_and_pops(create_member, operation_count):
    def run_program(steps):
        members, history = set(), []
        for _ in steps(members, history):
            for _ in range(operation_count):
                members.add(create_member(random.randrange(4 * operation_count)))
                members.discard(create_member(random.randrange(4 * operation_count)))
                if members and random.random() < 0.3:
                    history.append(members.pop())
            history.append((list(members), list(members.copy()), sys.getsizeof(members)))
        return history

    assert_recovers(run_program, snapshot_steps=(2, 5, 8), step_count=14)


def test_a_set_that_steps_have_emptied_retains_the_size_of_its_table():
    def run_program(steps):
        members = set()
        for step in steps(members):
            if step == 0:
                members.update(range(100))
                for member in range(100):
                    members.remove(member)
        members.update([1, 8, 16])
        return list(members)

    assert_recovers(run_program)


class Tags(frozenset):
    pass


@pytest.mark.parametrize("set_type", [frozenset, Tags])
def test_a_frozenset_has_the_same_order_and_hash(set_type):
    def run_program(steps):
        sets = []
        for step in steps(sets):
            sets.append(set_type(random.sample(range(0, 4096, 64), 3 * step)))
        return [(type(members), list(members), hash(members)) for members in sets]

    assert_recovers(run_program)


def test_strings_of_a_process_with_another_hash_seed_are_found_and_cause_no_replay_mismatch():
    source = """if True:
        import itertools, pickle, sys
        from tests.recovery.replay import create_graph
        graph = create_graph({*"abcdefgh", *map(frozenset, itertools.combinations("abcdefgh", 2))})
        pickle.dump((graph.take_snapshot(known_blobs={}), graph.take_fingerprint(known_blobs={})), sys.stdout.buffer)
    """
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    output = subprocess.check_output([sys.executable, "-c", source], env=environment, cwd=Path(__file__).parents[3])
    snapshot, fingerprint = pickle.loads(output)
    graph = create_graph(members := set())
    graph.restore_snapshot(snapshot)
    assert all(member in members for member in [*"abcdefgh", frozenset("ab")])
    assert list(graph.iterate_differences(fingerprint)) == []


class UnstableMember:
    """All instances collide, and the comparison number `equal_comparison_index` finds two of them equal."""

    comparison_count = 0
    equal_comparison_index = -1

    def __hash__(self):
        return 0

    def __eq__(self, other):
        UnstableMember.comparison_count += 1
        return self.comparison_count == self.equal_comparison_index


@pytest.mark.parametrize("set_type", [set, frozenset])
@pytest.mark.parametrize("comparison_index", range(1, 5))
def test_a_restored_table_holds_no_member_that_the_set_has_dropped(set_type, comparison_index, monkeypatch):
    snapshot = create_graph([set_type([UnstableMember(), UnstableMember()])]).take_snapshot(known_blobs={})
    graph = create_graph(state := [None])
    monkeypatch.setattr(UnstableMember, "comparison_count", 0)
    monkeypatch.setattr(UnstableMember, "equal_comparison_index", comparison_index)
    graph.restore_snapshot(snapshot)
    assert sum(map(bool, gc.get_referents(state[0]))) == len(state[0])


@pytest.mark.parametrize("member_count", [3, 100])
def test_a_set_that_another_thread_changes_during_a_restore_is_not_overwritten(member_count, monkeypatch):
    snapshot = create_graph(set(range(member_count))).take_snapshot(known_blobs={})
    graph = create_graph(members := set())
    memmove = ctypes.memmove  # It releases the GIL, so another thread could run during the call.
    monkeypatch.setattr(ctypes, "memmove", lambda *arguments: (memmove(*arguments), members.discard(1)))
    graph.restore_snapshot(snapshot)
    assert sorted(members) == [0, *range(2, member_count)]
