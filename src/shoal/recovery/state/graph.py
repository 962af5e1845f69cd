"""The state of one call of a resilient function: the graph of objects that are reachable from `shoal.steps` arguments.

The *baseline* is the set of objects in the graph before the first step. Each call of the function rebuilds the
baseline, so an attribute path identifies a baseline object in any process. A restore updates those objects in place,
and recreates the objects that steps had created. An `Image` is a captured graph, and its blobs are arrays of bytes.
"""

import logging
from collections.abc import Iterator
from functools import partial
from inspect import isclass, isgenerator, ismodule, isroutine
from io import BytesIO, StringIO
from typing import Any

from shoal.recovery.state import classification
from shoal.recovery.state.comparison import Comparison
from shoal.recovery.state.kinds import wrappers
from shoal.recovery.state.kinds.instances import FrozenSetKind, InstanceKind, is_hashed_by_value
from shoal.recovery.state.kinds.reduced import ReducedKind
from shoal.recovery.state.nodes import Blobs, Image, ImageHeader, Purpose
from shoal.recovery.state.process_state import HOOK_COUNTER, load_process_state
from shoal.recovery.state.restoration import Restoration, match_origins
from shoal.recovery.state.traversal import Scope, Traversal


class StateGraph:
    """The graph of `scope`'s root objects. Create it before the first step. Uncapturable state raises `TypeError`."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        traversal = Traversal(scope, Purpose.BASELINE, objects=(), origins=(), known_blobs={})
        self._baseline_image = traversal.create_image()
        self._baseline_objects = self._objects = traversal.objects
        self._origins = traversal.origins  # each object's parent and label, which form its attribute path
        self._verified_rng_names: set[str] = set()

    def can_take_snapshot(self) -> bool:
        """Return False while an FSDP2 module holds unreduced gradients, which a snapshot would omit."""
        return not any(map(wrappers.has_unreduced_gradients, self._objects))

    def take_snapshot(self, known_blobs: Blobs) -> Image:
        """Capture the state. A blob that is in `known_blobs` is shared and not copied."""
        blobs = {**self._baseline_image.blobs, **known_blobs}
        return Traversal(self._scope, Purpose.SNAPSHOT, self._objects, self._origins, blobs).create_image()

    def take_fingerprint(self, known_blobs: Blobs) -> Image:
        """Capture the values and digests of the state that `iterate_differences` compares."""
        return Traversal(self._scope, Purpose.FINGERPRINT, self._objects, self._origins, known_blobs).create_image()

    def restore_snapshot(self, snapshot: Image) -> None:
        """Restore the state from `snapshot`, which any call of the resilient function may have taken."""
        header: ImageHeader = snapshot.load_blob(snapshot.header_digest)
        origins = snapshot.load_blob(snapshot.origins_digest)
        restoration = Restoration(snapshot, match_origins(origins, self._origins, self._objects))
        self._objects, self._origins = restoration.restore_objects(), origins
        for name, root, entry in zip(self._scope.root_names, self._scope.roots, header.roots, strict=False):
            if type(root) is not tuple and restoration.decode_entry(entry) is not root:
                raise ValueError(
                    f"shoal.steps cannot restore {name} in place: the saved object differs in class, shape or size "
                    f"from the {type(root).__qualname__} that this call of the resilient function has passed"
                )
        load_process_state(header.process_state)
        unverified_names = {module.__name__ for module in self._scope.unverified if ismodule(module)}
        self._verified_rng_names = header.process_state.keys() - unverified_names - {HOOK_COUNTER}

    def iterate_differences(self, expected: Image) -> Iterator[str]:
        """Describe each entry in which the restored and replayed state differs from the fingerprint `expected`."""
        comparison = Comparison(expected, self.take_fingerprint(expected.blobs))
        if lost_paths := comparison.list_lost_paths():  # Not an error: the enclosing object may create one lazily.
            logging.getLogger("shoal").warning(
                "shoal.steps has not restored %s, which it cannot capture. The enclosing object must recreate each, "
                "in load_state_dict or __setstate__ or at its next use, and had not done so after the replay.",
                ", ".join(lost_paths),
            )
        return comparison.iterate_differences(self._scope.root_names, self._verified_rng_names)

    def revert_to_baseline(self) -> None:
        """Undo the steps' assignments, so that the next call finds the baseline in objects that outlive this call."""
        Restoration(self._baseline_image, self._baseline_objects).revert_objects()


def check_root(root: Any) -> None:
    """Raise `TypeError` unless `root`, an argument of `shoal.steps`, is mutable. This does not traverse the graph."""
    cls = type(root)
    if isinstance(root, tuple):
        for item in root:
            check_root(item)
        return
    if isinstance(root, partial | BytesIO | StringIO):  # mutable, but the checks below would reject them
        return
    kind = classification.classify_type(cls)
    is_immutable = kind is ReducedKind and is_hashed_by_value(cls)
    is_definition = isclass(root) or (isroutine(root) and kind is not InstanceKind)
    is_iterator = isinstance(root, Iterator) and kind is ReducedKind and not hasattr(cls, "state_dict")
    if is_iterator or isgenerator(root):
        advice = "Iterate with shoal.batches(loader), or derive each item from the step number"
    elif kind in (None, FrozenSetKind) or is_immutable or is_definition:
        advice = "Store the value in a dict or in an attribute, and pass that dict or object"
    else:
        return
    raise TypeError(f"shoal.steps cannot restore an object of class {cls.__qualname__} in place. {advice}.")
