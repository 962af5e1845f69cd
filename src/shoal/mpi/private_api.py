"""The private functions of `mpi4py.MPI` that mpi4py's own pure-Python modules, such as `util.pkl5`, import.

`MPI` exports them, in this order, as `_comm_lock_table`, `_comm_lock`, `_commctx_intra` and `_commctx_inter`.
"""

import itertools
import threading
from collections.abc import Hashable
from typing import Any

from shoal.mpi.comm import Comm, Intercomm, Intracomm
from shoal.mpi.communicator.context import CommContext
from shoal.mpi.communicator.creation import create_child
from shoal.mpi.communicator.rank_map import MAX_TAG


def get_lock_table(comm: Comm) -> dict[Hashable, Any]:
    return comm._context.locks


def get_lock(comm: Comm, key: Hashable = None) -> Any:
    return comm._context.locks.setdefault(key, threading.Lock())


def get_private_intracomm(comm: Intracomm) -> tuple[Intracomm, int]:
    """Return a duplicate of `comm` on which the program's messages cannot match, and a new tag."""
    duplicate, tag_counter, _ = _get_private_state(comm._context)
    return Intracomm._wrap(duplicate), next(tag_counter) % MAX_TAG


def get_private_intercomm(comm: Intercomm) -> tuple[Intercomm, int, Intracomm, bool]:
    """Return a duplicate of `comm`, a new tag, the local group's communicator, and a flag set in only one group."""
    duplicate, tag_counter, local_context = _get_private_state(comm._context)
    is_low_group = comm._context.rank_map.is_low_group
    return Intercomm._wrap(duplicate), next(tag_counter) % MAX_TAG, Intracomm._wrap(local_context), is_low_group


def _get_private_state(context: CommContext) -> tuple[Any, ...]:
    """Return a duplicate of `context`, a tag counter and the local group's context. The first call is collective."""
    if not context.private_state:
        duplicate = context.run_steps(create_child, CommContext(context.process_ids, context.remote_process_ids), "Dup")
        local_context = None
        if context.is_inter:
            local_context = context.run_steps(create_child, CommContext(context.process_ids), "Split")
        context.private_state = duplicate, itertools.count(), local_context
    return context.private_state
