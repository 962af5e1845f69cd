"""Random MPI programs for differential tests. A program is a list of steps, each a function of `STEPS` and a seed.

The seed gives every rank the same shapes but different data. A step returns all the memory that it could have
modified, which also detects out-of-bounds writes. The data are small integers, whose sums are exact in any order.
"""

import numpy as np

TYPE_CODES = "bhilBHILfdFD"
OP_NAMES_BY_DTYPE_KIND = {
    "iu": "SUM PROD MAX MIN BAND BOR BXOR LAND LOR LXOR",
    "f": "SUM PROD MAX MIN",
    "c": "SUM PROD",
}


class StepContext:
    """The random choices of one step. The `draw_*` methods return the same value on every rank."""

    def __init__(self, MPI, comm, seed):
        self.MPI, self.comm, self.rank, self.size = MPI, comm, comm.rank, comm.size
        self._shared_generator = np.random.default_rng(seed)
        self._rank_generator = np.random.default_rng([seed, MPI.COMM_WORLD.rank])
        self.dtype = np.dtype(self.draw_choice(TYPE_CODES))
        self.basic_type = MPI.Datatype.fromcode(self.dtype.char)
        self.root = self.draw_integer(self.size)
        self.count = self.draw_choice([0, 1, 2, 3, 7, 100, 3000, 40_000])
        self.is_blocking, self.is_in_place = self.draw_choice([True, False]), self.draw_choice([True, False, False])

    def draw_integer(self, limit, shape=None):
        return self._shared_generator.integers(limit, size=shape).tolist()

    def draw_choice(self, choices):
        return choices[self.draw_integer(len(choices))]

    def make_data(self, length):
        return self._rank_generator.integers(0, 4, length).astype(self.dtype)

    def make_spec(self, array):
        specs = [array, [array, self.basic_type], (array, self.dtype.char)]
        return specs[self._rank_generator.integers(len(specs))]

    def draw_op(self):
        names = next(names for kinds, names in OP_NAMES_BY_DTYPE_KIND.items() if self.dtype.kind in kinds)
        return getattr(self.MPI, self.draw_choice(names.split()))

    def call_collective(self, name, *args):
        if self.is_blocking:
            getattr(self.comm, name)(*args)
        else:
            getattr(self.comm, f"I{name.lower()}")(*args).Wait()

    def make_spaced_blocks(self, counts):
        """Return an array for blocks of `counts` elements, and displacements that permute the blocks and leave gaps."""
        displacements, end = [0] * len(counts), 0
        is_permuted = self._rank_generator.integers(2)
        for block in self._rank_generator.permutation(len(counts)) if is_permuted else range(len(counts)):
            displacements[block] = end + int(self._rank_generator.integers(2))
            end = displacements[block] + counts[block]
        return self.make_data(end + 1), displacements

    def draw_datatype(self, depth=2):
        """Return a derived datatype whose bytes do not overlap, and lie between 0 and its extent."""
        base = self.draw_datatype(depth - 1) if depth > 1 and self.draw_integer(2) else self.basic_type
        count, length, gap = 1 + self.draw_integer(4), 1 + self.draw_integer(3), self.draw_integer(3)
        displacements = self._shared_generator.permutation(count + 2)[:count] * length
        datatype = self.draw_choice(
            [
                lambda: base.Create_contiguous(count),
                lambda: base.Create_vector(count, length, length + gap),
                lambda: base.Create_hvector(count, length, (length + gap) * base.extent),
                lambda: base.Create_indexed(
                    [1 + self.draw_integer(length) for _ in displacements], displacements.tolist()
                ),
                lambda: base.Create_indexed_block(length, displacements.tolist()),
                lambda: base.Create_subarray(
                    [count + gap, 4, length + 1], [count, 2, length], [gap, 1, 1], self.draw_order()
                ),
                lambda: self.MPI.Datatype.Create_struct(
                    [count, 1], [self.basic_type.extent, 0], [base, self.basic_type]
                ),
            ]
        )()
        return datatype.Create_resized(0, datatype.ub + self.draw_integer(2) * self.basic_type.extent).Commit()

    def draw_order(self):
        return self.draw_choice([self.MPI.ORDER_C, self.MPI.ORDER_F])

    def make_elements(self, datatype, count):
        return self.make_data(count * datatype.extent // self.dtype.itemsize)


def run_broadcast(step):
    step.call_collective("Bcast", step.make_spec(x := step.make_data(step.count)), step.root)
    return x


def run_reduction(step):
    name, op = step.draw_choice(["Allreduce", "Reduce", "Scan", "Exscan"]), step.draw_op()
    x, out = step.make_data(step.count or 1), step.make_data(step.count or 1)
    is_in_place = step.is_in_place and (name != "Reduce" or step.rank == step.root)
    sendbuf = step.MPI.IN_PLACE if is_in_place else step.make_spec(x)
    root_arguments = [step.root] if name == "Reduce" else []
    step.call_collective(name, sendbuf, step.make_spec(out), op, *root_arguments)
    return x, None if (name, step.rank) == ("Exscan", 0) else out  # MPI leaves that output undefined


def run_reduce_scatter(step):
    has_equal_blocks = step.draw_integer(2)
    counts = (
        [step.count + 1] * step.size if has_equal_blocks else [1 + count for count in step.draw_integer(5, step.size)]
    )
    x, out = step.make_data(sum(counts)), step.make_data(counts[step.rank])
    buffers = (step.MPI.IN_PLACE, x) if step.is_in_place else (x, out)
    arguments = ("Reduce_scatter_block", *buffers) if has_equal_blocks else ("Reduce_scatter", *buffers, counts)
    step.call_collective(*arguments, step.draw_op())
    return buffers[1][: counts[step.rank]]


def run_location_op(step):
    name, code = step.draw_choice([("DOUBLE_INT", "d"), ("SHORT_INT", "h"), ("INT_INT", "i"), ("FLOAT_INT", "f")])
    x, out = np.zeros((2, 5), np.dtype(f"{code},i", align=True))
    x["f0"], x["f1"] = step.make_data(5).real, step.make_data(5).real
    pair_type = getattr(step.MPI, name)
    step.call_collective(
        "Allreduce", [x, pair_type], [out, pair_type], step.draw_choice([step.MPI.MINLOC, step.MPI.MAXLOC])
    )
    return out.tolist()


def run_user_op(step):
    """Reduce with matrix multiplication, which is not commutative."""

    def multiply_matrices(left, right, datatype):
        left, right = (np.frombuffer(operand, np.int64).reshape(-1, 2, 2) for operand in (left, right))
        right[...] = left @ right

    op, matrix_type = step.MPI.Op.Create(multiply_matrices), step.MPI.INT64_T.Create_contiguous(4).Commit()
    x, out = step.make_data(12).real.astype(np.int64), np.zeros(12, np.int64)
    step.call_collective(step.draw_choice(["Allreduce", "Scan"]), [x, matrix_type], [out, matrix_type], op)
    op.Free()
    return out


def transfer_equal_blocks(step):
    name = step.draw_choice(["Gather", "Scatter", "Allgather", "Alltoall"])
    has_root = name in ("Gather", "Scatter")
    x = step.make_data(step.count * (step.size if name in ("Scatter", "Alltoall") else 1))
    out = step.make_data(step.count * (1 if name == "Scatter" else step.size))
    buffers = [step.make_spec(x), step.make_spec(out)]
    if step.is_in_place and (not has_root or step.rank == step.root):
        buffers[1 if name == "Scatter" else 0] = step.MPI.IN_PLACE
    root_arguments = [step.root] if has_root else []
    step.call_collective(name, *buffers, *root_arguments)
    return x, out


def transfer_vector_blocks(step):
    name, counts = step.draw_choice(["Gatherv", "Scatterv", "Allgatherv"]), step.draw_integer(step.count + 2, step.size)
    local_block, (all_blocks, displacements) = step.make_data(counts[step.rank]), step.make_spaced_blocks(counts)
    is_in_place = step.is_in_place and (name == "Allgatherv" or step.rank == step.root)
    buffers = [
        step.MPI.IN_PLACE if is_in_place else step.make_spec(local_block),
        [all_blocks, counts, displacements, step.basic_type],
    ]
    root_arguments = [] if name == "Allgatherv" else [step.root]
    step.call_collective(name, *(buffers[::-1] if name == "Scatterv" else buffers), *root_arguments)
    return local_block, all_blocks


def run_alltoallv(step):
    count_matrix = np.array(step.draw_integer(step.count + 2, (step.size, step.size)))
    count_matrix = count_matrix + count_matrix.T if step.is_in_place else count_matrix
    send_counts, recv_counts = count_matrix[step.rank], count_matrix[:, step.rank].tolist()
    (x, send_displs), (out, recv_displs) = step.make_spaced_blocks(send_counts), step.make_spaced_blocks(recv_counts)
    sendbuf = step.MPI.IN_PLACE if step.is_in_place else [x, (send_counts, send_displs)]
    step.call_collective("Alltoallv", sendbuf, [out, (recv_counts, recv_displs), step.basic_type])
    return x, out


def transfer_derived_blocks(step):
    """Describe one buffer with a derived datatype, and the other as contiguous elements."""
    name = step.draw_choice(["Allgather", "Alltoall", "Alltoallw"])
    datatype = step.draw_datatype()
    count = 1 + step.draw_integer(3)
    basic_count = count * datatype.size // step.dtype.itemsize
    if name == "Alltoallw":
        ranks = np.arange(step.size)
        derived_spec = [
            step.make_elements(datatype, count * step.size),
            [count] * step.size,
            ranks * count * datatype.extent,
            [datatype] * step.size,
        ]
        contiguous_spec = [
            step.make_data(basic_count * step.size),
            [basic_count] * step.size,
            ranks * count * datatype.size,
            [step.basic_type] * step.size,
        ]
    else:
        derived_spec = [step.make_elements(datatype, count * step.size), count, datatype]
        contiguous_spec = [step.make_data(basic_count * step.size), basic_count, step.basic_type]
    step.call_collective(
        name,
        *step.draw_choice(
            [(derived_spec, contiguous_spec), (contiguous_spec, derived_spec), (step.MPI.IN_PLACE, derived_spec)]
        ),
    )
    return derived_spec[0], contiguous_spec[0], datatype.size, datatype.Get_extent(), datatype.Get_true_extent()


def run_derived_broadcast(step):
    datatype, count = step.draw_datatype(), step.draw_integer(4)
    x = step.make_elements(datatype, count + 1)
    step.call_collective("Bcast", step.draw_choice([[x, count, datatype], (x, datatype)]), step.root)
    return x


def send_in_ring(step):
    """Send around a ring in a random mode. The receive may have wildcards, and a buffer longer than the message."""
    MPI, status, tag, shift = step.MPI, step.MPI.Status(), step.draw_integer(1000), step.draw_integer(step.size)
    datatype, count = (
        (step.draw_datatype(), step.draw_integer(4)) if step.draw_integer(2) else (step.basic_type, step.count)
    )
    x = step.make_elements(datatype, count)
    out = step.make_elements(datatype, count + (extra_count := step.draw_integer(2)))
    envelope = step.draw_choice([(step.rank - shift) % step.size, MPI.ANY_SOURCE]), step.draw_choice([tag, MPI.ANY_TAG])
    send_request = step.draw_choice([step.comm.Isend, step.comm.Issend])(
        [x, count, datatype], (step.rank + shift) % step.size, tag
    )
    target = [out, count + extra_count, datatype]
    step.draw_choice(
        [
            lambda: step.comm.Recv(target, *envelope, status),
            lambda: MPI.Request.Waitany([MPI.Request(), step.comm.Irecv(target, *envelope)], status),
            lambda: step.comm.Mprobe(*envelope).Recv(target, status),
            lambda: step.comm.Probe(*envelope, status) and step.comm.Recv(target, status.source, status.tag),
        ]
    )()
    send_request.Wait()
    step.comm.Barrier()  # otherwise a wildcard could match a later step's message
    return out, status.source, status.tag, status.Get_count(datatype), status.Get_elements(step.basic_type)


def exchange_objects(step):
    item, comm = {"rank": step.rank, "data": step.make_data(step.count)}, step.comm
    return step.draw_choice(
        [
            lambda: comm.bcast(item, step.root),
            lambda: comm.gather(item, step.root),
            lambda: comm.scatter([(item, rank) for rank in range(step.size)], step.root),
            lambda: comm.allgather(item),
            lambda: comm.alltoall([(item, rank) for rank in range(step.size)]),
            lambda: comm.allreduce([item]),
            lambda: comm.reduce([item], root=step.root),
            lambda: comm.scan(str(step.rank)),
            lambda: comm.exscan([item]),
            lambda: comm.sendrecv(item, (step.rank + 1) % step.size, source=(step.rank - 1) % step.size),
        ]
    )()


def exchange_with_neighbors(step):
    dims = step.draw_choice([[step.size], [step.size, 1], [1, step.size]])
    # Open MPI and MPICH pair the two edges of a periodic axis of fewer than three ranks in different ways.
    cart_comm = step.comm.Create_cart(dims, [length > 2 and step.draw_integer(2) for length in dims])
    x, out = step.make_data(4 * len(dims)), step.make_data(4 * len(dims))
    cart_comm.Neighbor_alltoall(x, out)
    results = (
        out,
        cart_comm.coords,
        [None if rank == step.MPI.PROC_NULL else rank for rank in cart_comm.Shift(0, 1)],
        cart_comm.neighbor_allgather(step.rank),
    )
    cart_comm.Free()
    return results


def run_on_subgroup(step):
    """Run another step on each communicator of a split."""
    colors = step.draw_integer(2, step.size)
    keys = step.draw_integer(3, step.size)
    run_step = step.draw_choice([other_step for other_step in STEPS if other_step is not run_on_subgroup])
    seed = step.draw_integer(2**32)
    subcomm = step.comm.Split(colors[step.rank], keys[step.rank])
    results = subcomm.rank, subcomm.size, run_step(StepContext(step.MPI, subcomm, seed))
    subcomm.Free()
    return results


STEPS = [
    run_broadcast,
    run_reduction,
    run_reduce_scatter,
    run_location_op,
    run_user_op,
    transfer_equal_blocks,
    transfer_vector_blocks,
    run_alltoallv,
    transfer_derived_blocks,
    run_derived_broadcast,
    send_in_ring,
    exchange_objects,
    exchange_with_neighbors,
    run_on_subgroup,
]


def run_program(MPI, program):
    return [run_step(StepContext(MPI, MPI.COMM_WORLD, seed)) for run_step, seed in program]
