"""Snapshots of Python objects. `assert_recovers` compares a program's result with and without simulated failures."""

import array
import dataclasses
import enum
import functools
import io
import itertools
import logging
import math
import random
import sys
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from shoal.recovery.state.graph import StateGraph
from shoal.recovery.state.traversal import Scope
from tests.recovery.replay import assert_recovers, create_graph, replay_program


def test_random_generators_produce_the_same_sequence_after_a_recovery():
    def run_program(steps):
        python_rng, numpy_rng, legacy_rng = random.Random(1), np.random.default_rng(2), np.random.RandomState(3)
        draws = []
        for _ in steps(python_rng, numpy_rng, legacy_rng, draws):
            draws += python_rng.gauss(), numpy_rng.spawn(1)[0].random(), numpy_rng.random(), legacy_rng.randn()
            draws += random.random(), np.random.randn()
        return draws

    assert_recovers(run_program)


def test_a_global_generator_that_a_step_stores_is_not_restored_as_a_copy():
    import torch

    def run_program(steps):
        state, draws = {}, []
        for step in steps(state, draws):
            if step == 0:
                state.update(python=random.random, numpy=np.random.mtrand._rand, torch=torch.default_generator)
                state["bits"] = np.random.Generator(np.random.get_bit_generator())
            draws += state["python"](), state["numpy"].rand(), torch.rand((), generator=state["torch"]).item()
            draws += state["bits"].random(), random.random(), np.random.rand(), torch.rand(()).item()
        return draws

    assert_recovers(run_program)


@pytest.mark.parametrize("arguments", [(), (2**70, -3), (0.1, 0.2)], ids=str)
def test_an_itertools_count_is_restored(arguments):
    def run_program(steps):
        state = SimpleNamespace(counter=itertools.count(*arguments), values=[])
        for _ in steps(state):
            state.values.append(next(state.counter))
        return state.values

    assert_recovers(run_program)


def test_nested_objects_are_restored_in_place():
    @dataclasses.dataclass(slots=True)
    class Meter:
        window: deque
        total: float = 0.0

    @dataclasses.dataclass(frozen=True)
    class Record:
        step: int

    def run_program(steps):
        window, counts, ordered_dict, seen = deque(maxlen=3), Counter(), OrderedDict(), set()
        byte_array, float_array, text, losses = bytearray(), array.array("f"), io.StringIO(), list(range(100))
        meter = Meter(window)
        holder = SimpleNamespace(
            children=(meter, [counts, ordered_dict]),
            seen=seen,
            stale=1,
            buffers=[byte_array, float_array, text, losses],
        )
        for step in steps(holder):
            window.append(step), seen.update([f"step {step}", Record(step)]), losses.append(np.float32(step))
            byte_array.append(step), float_array.append(step), text.write(str(step))
            meter.total += sum(window)
            counts[step % 2] += 1
            ordered_dict[Record(step)] = Meter(deque([step], 2))
            ordered_dict.move_to_end(Record(0))
            vars(holder).pop("stale", None)
        containers = counts, ordered_dict, byte_array, float_array, losses, text.getvalue(), sorted(map(repr, seen))
        return repr((meter, containers, list(vars(holder))))

    assert_recovers(run_program)


def test_immutable_values_and_functions_that_steps_create_are_restored():
    Phase, Point = enum.Enum("Phase", "WARM_UP DECAY"), namedtuple("Point", "x y")

    def run_program(steps):
        state = {"nested": defaultdict(lambda: defaultdict(lambda: 5)), "values": []}
        for step in steps(state):
            state["nested"][step % 2][step % 3] += 1
            values = Phase(1 + step % 2), Point(step, [step]), Fraction(step, 3), timedelta(step), Path(f"/{step}")
            state["values"] += [values, frozenset("abc"), slice(step), float, len, np.add, random]
            state["scale"] = functools.partial(max, state.get("scale", abs)(1) + step)
        return repr(state["values"]), state["scale"](0), {key: dict(row) for key, row in state["nested"].items()}

    assert_recovers(run_program)


def test_exceptions_and_the_masked_constant_that_steps_store_are_restored():
    class StepError(Exception):
        def __init__(self, step):
            super().__init__(f"step {step} failed")
            self.step = step

    class ShardError(OSError):
        def __init__(self, *, path):
            super().__init__(5, "unreadable", path)

    class MissingShardError(OSError):
        def __init__(self):
            super().__init__("missing")
            self.errno = 2

    def run_program(steps):
        errors, means = [], []
        for step in steps(errors, means):
            errors += StepError(step), ShardError(path="shard"), np.exceptions.AxisError(step, ndim=0)
            errors += ImportError("absent", name="module"), ExceptionGroup("group", [KeyError(step)])
            errors += MissingShardError(), SyntaxError("invalid", ("file", 7, 1, "text")), StopIteration(step)
            means.append(np.ma.masked_all(2).mean())
        descriptions = [(type(error), str(error), vars(error), getattr(error, "name", None)) for error in errors]
        descriptions += [getattr(error, "errno", None) for error in errors]
        return descriptions, [mean is np.ma.masked for mean in means]

    assert_recovers(run_program)


def test_cycles_long_chains_weak_references_and_id_keys_are_restored(request):
    request.addfinalizer(functools.partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)  # The length of the chain follows this limit, which other tests may have raised.

    class Link:
        def __init__(self, previous):
            self.previous, self.cycle, self.method = previous, self, self.count_links

        def count_links(self):
            link, count = self, 0
            while link:
                link, count = link.previous, count + 1
            return count

    def run_program(steps):
        weights = np.zeros(1)
        state = {"tail": None, "by id": {id(weights): 0}, "ids": {id(weights)}}
        for _ in steps(state, weights):
            for _ in range(sys.getrecursionlimit() // 3 + 1):
                state["tail"] = Link(state["tail"])
            state["by id"][id(weights)] += id(weights) in state["ids"]
            state.setdefault("weak", weakref.ref(state["tail"]))
        return state["tail"].cycle.method(), state["weak"]().method(), state["by id"][id(weights)]

    assert_recovers(run_program, [4])


def test_an_attribute_whose_name_ends_with_a_parenthesis_is_restored():
    def run_program(steps):
        metrics = SimpleNamespace(**{"loss (train)": 0})
        for step in steps(metrics):
            vars(metrics)["loss (train)"] += step
        return metrics

    assert_recovers(run_program)


def test_a_cycle_through_sets_of_objects_that_are_hashed_by_value_is_restored():
    @dataclasses.dataclass(unsafe_hash=True)
    class Vertex:
        name: tuple
        neighbors: set = dataclasses.field(default_factory=set, compare=False)

    def run_program(steps):
        vertices = []
        for step in steps(vertices):
            vertices.append(Vertex(("vertex", step), set(vertices)))
            vertices[0].neighbors.add(vertices[-1])
        return [[other in vertex.neighbors for other in vertices] for vertex in vertices]

    assert_recovers(run_program)


def test_the_attributes_of_a_function_that_a_step_creates_are_restored():
    def run_program(steps):
        state = {}
        for step in steps(state):
            state.setdefault("callback", lambda: None)
            vars(state["callback"]).setdefault("steps", []).append(step)
        return state["callback"].steps

    assert_recovers(run_program)


def test_a_dict_iterator_that_is_restored_as_a_list_iterator_causes_no_replay_mismatch():
    def run_program(steps):
        state = SimpleNamespace(iterator=iter(dict.fromkeys(range(10)).items()), items=[])
        for _ in steps(state):
            state.items.append(next(state.iterator))
        return state.items

    assert_recovers(run_program)


def test_arrays_of_every_dtype_and_subclass_retain_their_values_and_layout():
    def run_program(steps):
        objects, masked_array = np.array([[], None], object), np.ma.masked_array(np.ones(3), [0, 0, 0])
        state = {"frame": pd.DataFrame({"loss": [0.0], "name": ["a"]}), "created": []}
        for step in steps(state, objects, masked_array):
            objects[0].append(step)
            masked_array[step % 3] = np.ma.masked if step == 1 else masked_array.sum()
            base = np.arange(24.0).reshape(2, 3, 4) + step
            state["created"] += [base.transpose(1, 2, 0) * 2, base[::-1, 1], np.broadcast_to(base[0, 0], (5, 4))]
            state["created"] += [np.empty((0, 2)), np.array(step, "M8[s]"), np.array(["a" * step], "T")]
            state["created"] += [np.rec.array([(step, 2.0)], "i4,f8"), np.ma.masked_less(base[0, 0], 4)]
            state["frame"].loc[step] = [state["frame"]["loss"].sum() + step, "b"]
        layouts = [(item.strides if item.size else (), item.flags.writeable) for item in state["created"]]
        return repr((objects, masked_array, state)), layouts

    assert_recovers(run_program)


def test_an_array_that_steps_only_rebind_is_not_written():
    def run_program(steps):
        dataset = np.arange(12.0).reshape(4, 3)
        dataset.flags.writeable = False
        initial_array = np.ones(3)
        state = {"scores": initial_array, "batch": dataset[0]}
        for step in steps(state):
            state["scores"] = state["scores"] * 0.5 + initial_array + state["batch"]
            state["batch"] = dataset[step % 4]
        return state["scores"].tolist(), initial_array.tolist(), dataset.tolist()

    assert_recovers(run_program)


def test_unchanged_data_that_differs_between_calls_is_restored():
    projection = np.random.default_rng().random(3)
    snapshot = create_graph(projection).take_snapshot(known_blobs={})
    create_graph(replacement := np.zeros(3)).restore_snapshot(snapshot)
    assert replacement.tolist() == projection.tolist()


def test_unchanged_data_is_copied_once():
    state = SimpleNamespace(images=np.ones(1 << 20), names=[(str(index), index) for index in range(10_000)], count=0)
    state.records = [{"label": index} for index in range(5_000)]
    state.text, state.labels = "text" * 100_000, tuple(range(50_000))
    graph = create_graph(state)
    first_snapshot = graph.take_snapshot(known_blobs={})
    state.count += 1
    second_snapshot = graph.take_snapshot(first_snapshot.blobs)
    new_bytes = sum(
        blob.nbytes for digest, blob in second_snapshot.blobs.items() if blob is not first_snapshot.blobs.get(digest)
    )
    assert 0 < new_bytes < 50_000
    create_graph(replacement := SimpleNamespace()).restore_snapshot(second_snapshot)
    np.testing.assert_equal(vars(replacement), vars(state))


def test_only_the_part_of_an_allocation_that_the_state_views_is_captured(tmp_path):
    np.save(path := tmp_path / "dataset.npy", np.ones(1 << 18))
    base_array = np.zeros(1 << 18)
    snapshot = create_graph(base_array[8:16], np.load(path, "r")).take_snapshot(known_blobs={})
    assert sum(blob.nbytes for blob in snapshot.blobs.values()) < 50_000
    base_array[:] = 1
    create_graph(base_array[8:16], np.load(path, "r")).restore_snapshot(snapshot)
    assert np.flatnonzero(base_array == 0).tolist() == list(range(8, 16))


def test_state_that_outlives_a_call_is_reverted_to_its_initial_structure():
    initial_array, constant_value = np.zeros(1), np.ones(1)
    graph = create_graph(state := {"scores": initial_array})
    state.update(scores=constant_value, added=1)
    snapshot = graph.take_snapshot(known_blobs={})
    graph.revert_to_baseline()
    assert list(state) == ["scores"] and state["scores"] is initial_array
    create_graph(state).restore_snapshot(snapshot)
    assert (state["scores"][0], constant_value[0], initial_array[0]) == (1, 1, 0)


def test_items_under_keys_that_differ_between_calls_are_paired_in_order():
    snapshot = create_graph({1: lambda: "old", 2: np.ones(1)}).take_snapshot(known_blobs={})
    create_graph(hooks := {2: lambda: "new", 3: (array := np.zeros(1))}).restore_snapshot(snapshot)
    assert hooks[1]() == "new" and hooks[2] is array and array[0] == 1


def test_locks_files_loggers_and_modules_of_the_new_call_are_retained(tmp_path):
    def run_program(steps):
        with (tmp_path / "log").open("w") as file:
            handles = [threading.Lock(), file, logging.getLogger("test"), np, lambda: file]
            holder = SimpleNamespace(handles=list(handles))
            for _ in steps(holder):
                holder.handles.reverse()
            return [handles.index(handle) for handle in holder.handles]

    assert_recovers(run_program)


def test_state_dict_restores_state_that_is_not_in_attributes():
    class Native(random.Random):
        __reduce__ = None
        state_dict, load_state_dict = random.Random.getstate, random.Random.setstate

    class Stream:
        def __init__(self):
            self.call_count = 0
            self.load_state_dict({"position": 0})

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]
            self.items = (index * index for index in range(self.position, 100))

    def run_program(steps):
        stream, native_rng, totals = Stream(), Native(0), {"sum": 0}
        adapter = SimpleNamespace(state_dict=lambda: dict(totals), load_state_dict=lambda state: totals.update(state))
        for _ in steps(stream, native_rng, adapter):
            totals["sum"] += next(stream.items) * stream.call_count + native_rng.random()
            stream.position, stream.call_count = stream.position + 1, stream.call_count + 1
        return totals

    assert_recovers(run_program)


@pytest.mark.parametrize("create_value", [lambda: (item for item in "ab"), threading.Thread, Path(__file__).open])
def test_the_error_for_an_uncapturable_object_names_its_path(create_value):
    value = create_value()
    with pytest.raises(TypeError, match=r'shoal.steps cannot capture state\[1\]\["loader"\]\._iterator\[0\], an'):
        create_graph([], {"loader": SimpleNamespace(_iterator=(value,))})
    if hasattr(value, "close"):
        value.close()


def test_a_handle_that_a_step_creates_is_rejected():
    graph = create_graph(state := {})
    state["event"] = threading.Event()
    with pytest.raises(TypeError, match=r'state\[0\]\["event"\].*create it before the loop'):
        graph.take_fingerprint(known_blobs={})


def test_a_lock_that_a_step_creates_and_does_not_release_is_rejected():
    graph = create_graph(locks := [])
    locks.append(threading.Lock())
    with locks[0], pytest.raises(TypeError, match=r"state\[0\]\[0\].*create it before the loop"):
        graph.take_snapshot(known_blobs={})


@pytest.mark.parametrize("create_item", [threading.Event, lambda: (item for item in "ab")], ids=["handle", "generator"])
@pytest.mark.parametrize("is_rebound", [False, True])
@pytest.mark.parametrize("method_names", [("state_dict", "load_state_dict"), ("__getstate__", "__setstate__")])
def test_uncapturable_items_that_their_owner_loads_are_retained(create_item, is_rebound, method_names):
    def save_state(self):
        return {"count": len(self.items)}

    def load_state(self, state):
        if is_rebound:
            self.items = []
        self.items[:] = [create_item() for _ in range(state["count"])]

    Owner = type("Owner", (), dict(zip(method_names, (save_state, load_state), strict=True)))

    def run_program(steps):
        owner = Owner()
        owner.items = []
        for _ in steps(owner):
            owner.items.append(create_item())
        return len(owner.items)

    assert_recovers(run_program)


def test_an_uncapturable_object_that_getstate_returns_is_rejected():
    class Estimator:
        def __setstate__(self, state):
            vars(self).update(state)

    graph = create_graph(estimator := Estimator())
    estimator.events = [threading.Event()]
    with pytest.raises(TypeError, match=r"cannot capture state\[0\]\.events\[0\], an object of class Event"):
        graph.take_snapshot(known_blobs={})


def test_a_class_that_a_step_defines_is_rejected():
    graph = create_graph(state := [])
    state.append(dataclasses.make_dataclass("DefinedInAStep", ["loss"])(1.0))
    with pytest.raises(TypeError, match=r"state\[0\]\[0\], since a step has defined its class DefinedInAStep"):
        graph.take_fingerprint(known_blobs={})


def test_an_array_of_another_shape_is_rejected():
    with pytest.raises(ValueError, match=r"state\[0\] in place.*shape"):
        create_graph(np.zeros(3)).restore_snapshot(create_graph(np.zeros(1)).take_snapshot(known_blobs={}))


def test_a_replay_reports_each_differing_entry_except_unverified_ones():
    def run_program(steps):
        state, timings = SimpleNamespace(count=0, weights=[np.zeros(2)]), []
        state.timings = timings
        for call_count, _ in enumerate(steps(state, unverified=[timings, np.random]), 1):
            state.count = call_count
            state.weights[0] += call_count
            timings.append(call_count), random.seed(call_count), np.random.seed(call_count)
        return len(timings)

    expected, actual, differences = replay_program(run_program)
    assert actual == expected
    assert differences == [
        "state[0].count is 1, and was 4",
        "state[0].weights[0] has other values",
        "the global generator of random has another state",
    ]


def test_a_replay_ignores_uninitialized_bytes_and_the_sharing_of_constants():
    constant_value = [1, 2]

    def run_program(steps):
        state = {}
        for step in steps(state):
            padded_array = np.random.default_rng().random(4)
            padded_array[::2] = step
            state[step] = constant_value, padded_array[::2]
        return repr(state)

    assert_recovers(run_program)


class Particle:
    def get_name(self):
        return self.name


@pytest.mark.parametrize("is_created_in_step", [False, True])
def test_weak_containers_are_restored_and_still_drop_freed_objects(is_created_in_step):
    def create_containers():
        return weakref.WeakKeyDictionary(), weakref.WeakValueDictionary(), weakref.WeakSet()

    def run_program(steps):
        first_particle = Particle()
        state = SimpleNamespace(particles=deque(maxlen=2), containers=create_containers(), history=[])
        state.containers[0][first_particle] = 0
        for step in steps(state, first_particle):
            if is_created_in_step and step == 0:
                state.containers = create_containers()
            counts, particles_by_step, members = state.containers
            counts[first_particle] = counts.get(first_particle, 0) + step
            state.history.append(state.method()() if step else None)
            state.particles.append(Particle())
            state.particles[-1].name = counts[state.particles[-1]] = step
            particles_by_step[step] = state.particles[-1]
            members.add(state.particles[-1])
            state.method = weakref.WeakMethod(state.particles[-1].get_name)
            state.history.append((list(counts.values()), list(particles_by_step), len(members)))
        return state.history

    assert_recovers(run_program)


@pytest.mark.parametrize("other_key_count", [0, 100])
def test_nan_keys_remain_distinct_and_nan_constants_are_still_found(other_key_count):
    def run_program(steps):
        counts, members = Counter(range(other_key_count)), set()
        for step in steps(counts, members):
            counts.update({float("nan"): step, (np.float32("nan"), 1): -step, np.nan: 1, math.nan: 2})
            members.update([np.nan, float("nan")])
        return list(counts.values()), len(members)

    assert_recovers(run_program)


def test_attributes_with_non_string_names_are_restored():
    def run_program(steps):
        holder, key = SimpleNamespace(), Particle()
        vars(holder).update({1: 0, "1": 0, key: 0})
        for step in steps(holder, key):
            vars(holder).update({name: total + step for name, total in vars(holder).items()} | {(step,): 0})
        return list(vars(holder).values()), vars(holder)[key]

    assert_recovers(run_program)


@pytest.mark.parametrize("items", [range(30), range(2**70, 2**70 - 99, -3), range(2), [1, 2], "ab"], ids=str)
def test_an_iterator_that_a_local_variable_also_refers_to_is_restored_in_place(items):
    def run_program(steps):
        iterator = iter(items)
        state = SimpleNamespace(iterator=iterator, items=[])
        for _ in steps(state):
            state.items.append(next(iterator, None))
        return state.items

    assert_recovers(run_program)


@pytest.mark.parametrize(
    "iterator", [enumerate("ab"), itertools.count(), itertools.count(0.5), iter({1: 2}), iter({1})]
)
def test_an_iterator_in_a_local_variable_is_rejected_if_it_cannot_be_restored_in_place(iterator):
    with pytest.raises(TypeError, match=r"cannot capture state\[0\], an object of class"):
        StateGraph(Scope([[iterator]], root_names=["state"], local_ids={id(iterator)}))


def test_a_write_to_a_restored_frame_does_not_change_a_copy_on_write_view():
    def run_program(steps):
        frame, state, history = pd.DataFrame({"loss": np.zeros(8), "rate": np.ones(8)}), {}, []
        for step in steps(frame, state, history):
            frame.iloc[step, 0] = step + 1
            history.append(state["previous"].tolist() if step else None)
            state["previous"] = frame["loss"]
        return history

    assert_recovers(run_program)


def test_a_view_of_a_frame_in_a_local_variable_causes_no_replay_mismatch():
    def run_program(steps):
        state = {"frame": pd.DataFrame(np.zeros((8, 2)))}
        for step in steps(state):
            state["frame"].iloc[step, 0] = step
            state["frame"] = state["frame"].copy()
            column = state["frame"][0]
        return column.tolist()

    assert_recovers(run_program)


def test_kd_trees_rotations_and_jumped_random_generators_that_steps_create_are_restored():
    from scipy.spatial import KDTree
    from scipy.spatial.transform import Rotation

    def run_program(steps):
        state, history = {"rng": np.random.default_rng(0)}, []
        for step in steps(state, history):
            history.append(state["tree"].query(state["rotation"].as_rotvec()) if step else None)
            state["rng"] = np.random.Generator(state["rng"].bit_generator.jumped())
            state["tree"] = KDTree(state["rng"].random((200, 3)))
            state["rotation"] = Rotation.from_rotvec([step, 0, 0])
        return history

    assert_recovers(run_program)


def test_a_thread_local_a_partial_and_a_memory_file_are_restored_in_place():
    def run_program(steps):
        thread_state, add_offset, file = threading.local(), functools.partial(sum, start=0), io.BytesIO()
        thread_state.total = 0
        for step in steps(thread_state, add_offset, file):
            add_offset.keywords["start"] += step
            thread_state.total += add_offset([step])
            file.write(bytes([step]))
        return thread_state.total, file.getvalue()

    assert_recovers(run_program)


@pytest.mark.parametrize("is_recreated", [False, True])
@pytest.mark.parametrize("is_baseline", [False, True])
def test_a_generator_that_load_state_dict_does_not_recreate_is_reported(is_baseline, is_recreated, caplog):
    def create_generator(start):
        yield from itertools.count(start)

    class Stream:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if is_recreated:
                self.items = create_generator(1)

    def run_program(steps):
        stream = Stream()
        stream.items = create_generator(0) if is_baseline else None
        for step in steps(stream):
            if step == 0:
                stream.items = stream.items or create_generator(0)
                next(stream.items)

    replay_program(run_program)
    assert ("has not restored state[0].items" in caplog.text) != is_recreated
