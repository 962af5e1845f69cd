"""The global state in every recovery snapshot: the random generators, and the counter that numbers torch's hooks."""

import pickle
import random
import sys
from pkgutil import resolve_name

import numpy as np

from shoal.recovery.state.nodes import serialize_scalars

HOOK_COUNTER = "torch.utils.hooks"
"""The module of `RemovableHandle.next_id`. Hooks are keyed by that counter, so a replay must repeat its values."""
_GENERATOR_NAMES = (
    "random:_inst",
    "numpy.random:mtrand._rand",
    "numpy.random:mtrand._rand._bit_generator",
    "torch:default_generator",
)


def find_global_generators() -> dict[int, str]:
    """Return the name of each global random generator, in the format of `pkgutil.resolve_name`, by its `id`."""
    return {id(resolve_name(name)): name for name in _GENERATOR_NAMES if sys.modules.get(name.partition(":")[0])}


def save_process_state() -> dict[str, bytes]:
    """Return the pickled state of each random generator in use and of the hook counter, by module name."""
    states = {"random": random.getstate(), "numpy.random": np.random.get_state(legacy=False), HOOK_COUNTER: 0}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
        states[HOOK_COUNTER] = torch.utils.hooks.RemovableHandle.next_id
        if torch.cuda.is_initialized():
            states["torch.cuda"] = torch.cuda.get_rng_state().numpy()
    return {name: serialize_scalars(state) for name, state in states.items()}


def load_process_state(pickled_states: dict[str, bytes]) -> None:
    """Restore the entries of `pickled_states`, which is a result of `save_process_state`."""
    states = {name: pickle.loads(data) for name, data in pickled_states.items()}
    random.setstate(states["random"])
    np.random.set_state(states["numpy.random"])
    if "torch" in states:
        import torch

        torch.set_rng_state(torch.from_numpy(states["torch"]))
        if "torch.cuda" in states:
            torch.cuda.set_rng_state(torch.from_numpy(states["torch.cuda"]))
    if HOOK_COUNTER in states and (hooks := sys.modules.get(HOOK_COUNTER)):
        hooks.RemovableHandle.next_id = states[HOOK_COUNTER]
