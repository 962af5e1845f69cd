import io
import pickle
from collections import OrderedDict, deque
from dataclasses import dataclass

import cloudpickle
import numpy as np

from shoal.recording.pickle_digest import compute_pickle_digest


@dataclass(eq=False)
class Node:
    value: object


def compute_digest(value, dumps=pickle.dumps):
    return compute_pickle_digest(io.BytesIO(dumps(value)))


def create_cycle(value):
    node = Node([value])
    node.value.append(node)
    return node


def test_the_digest_ignores_object_identity_and_the_order_of_sets_and_dicts():
    def create_class():
        return type("Local", (), {"scale": 2})

    nodes, text = [Node(index) for index in range(50)], "a" * 100
    assert compute_digest(set(nodes)) == compute_digest({Node(index) for index in reversed(range(50))})
    assert compute_digest({1: 2, 3: 4}) == compute_digest({3: 4, 1: 2})
    assert compute_digest([text, text]) == compute_digest([text, "".join(["a"] * 100)])
    assert compute_digest(create_cycle(1)) == compute_digest(create_cycle(1))
    assert compute_digest(create_class(), cloudpickle.dumps) == compute_digest(create_class(), cloudpickle.dumps)


def test_different_values_have_different_digests():
    values = [1, 1.0, "1", b"1", None, 0.0, -0.0, int, float]
    values += [[1], (1,), {1}, {1: 1}, [1, 2], [2, 1], [[1], 2], [1, [2]]]
    values += [Node(1), Node(2), create_cycle(1), create_cycle(2), np.ones(2), np.ones((1, 2)), np.ones(2, np.int64)]
    values += [deque([1]), deque([2]), OrderedDict(a=1), OrderedDict(a=2)]
    assert len(set(map(compute_digest, values))) == len(values)


def test_computing_a_digest_calls_no_reduce_callable(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    compute_digest(FileCreator())
    assert not (tmp_path / "created").exists()
