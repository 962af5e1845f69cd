"""Access to the copy tables, from which compiled code selects a memory copy loop for each class of copy.

Trials are timed copies that update a table. A slot is a rank's buffer in its group's shared memory.
"""

from contextlib import contextmanager

from shoal.kernels import layout, native

CopyTable = layout.CopyClass * (layout.COPY_SIZE_CLASS_COUNT * layout.COPY_DISTANCE_CLASS_COUNT)


def get_process_table(direction):
    return CopyTable.from_address(native.get_function("get_copy_table")(direction))


def get_slot_tables(group):
    """Return the tables of this rank's copies into its slots. The second table is for one-way calls of 2 ranks."""
    slots_address = group._comm.local_backend.slots_address + 2 * group.rank * layout.SLOT_BYTES  # two slots per rank
    table_address = slots_address + layout.SLOT_COPY_TABLE_OFFSET
    return [CopyTable.from_address(table_address + index * layout.SLOT_BYTES) for index in range(2)]


def get_ring_table(cursor):
    """Return the table of the message ring buffer that `cursor` refers to."""
    return CopyTable.from_address(cursor.ring_address + layout.RING_COPY_TABLE_OFFSET)


def reset_table(table):
    table[:] = CopyTable()


@contextmanager
def force_copy_loop(loop, *shared_tables):
    """Select `loop` in this process's tables and in `shared_tables`, and suspend their trials."""
    tables = [*map(get_process_table, range(layout.TO_PEER)), *shared_tables]  # TO_PEER has no process table
    forced_class = layout.CopyClass(
        copy_index=2**40, warmup_bytes=2**40, trial_end_ns=layout.NO_TIMEOUT_NS, selected_loop=loop
    )
    for table in tables:
        table[:] = [forced_class] * len(table)
    try:
        yield
    finally:
        for table in tables:
            reset_table(table)
