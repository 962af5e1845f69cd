"""The decoder (kernels that parse arguments) agrees with the slow path in Python, and leaks no references."""

import dataclasses
from contextlib import suppress

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.comm.queue import ALL_REQUESTS
from shoal.comm.request import wait_any
from shoal.core.dtypes import INT64
from tests.numpy import cases
from tests.support.decoder_check import compare_decoder
from tests.support.reference_counts import assert_no_leaks


@settings(max_examples=settings().max_examples // 2)
@given(cases.generate_cases(sizes=[1, 2, 3], rows=st.integers(0, 9)))
def test_the_decoder_agrees_with_the_slow_path_on_valid_collectives(run_on_group, case):
    def run_rank(group):
        with compare_decoder(group._comm):
            for row_count in case.rows + 1, case.rows:  # the second reuses the first's cached plan
                cases.run_case(group, dataclasses.replace(case, rows=row_count), repeat_count=1)
            group.barrier()
            group.barrier()

    run_on_group(case.size, run_rank)


def test_the_decoder_agrees_with_the_slow_path_on_arbitrary_lengths_and_counts(run_on_group):
    """Every rank passes the same arguments, so that all ranks reject the same calls."""

    def run_rank(group):
        rng = np.random.default_rng(0)
        with compare_decoder(group._comm) as checker:
            for _ in range(600):
                input_rows, output_rows, *count_values = rng.integers([0, 0, -1, -1], [5, 9, 4, 4]).tolist()
                x, out = np.ones((input_rows, 2)), [None, np.empty((output_rows, 2))][rng.integers(2)]
                counts, out_counts = [[None, [count] * 2][rng.integers(2)] for count in count_values]
                name, keywords = [
                    ("all_reduce", {}),
                    ("all_gather", {"counts": counts}),
                    ("reduce_scatter", {"counts": counts}),
                    ("scatter", {"counts": counts}),
                    ("all_to_all", {"counts": counts, "out_counts": out_counts}),
                ][rng.integers(5)]
                with suppress(ValueError):
                    getattr(group, name)(x, out=out, **keywords)
        assert checker.compared_count > 100

    run_on_group(2, run_rank)


def test_the_decoder_agrees_with_the_slow_path_on_messages_and_scalars(run_on_group):
    def run_rank(group):
        with compare_decoder(group._comm) as checker:
            for length in range(1, 5):
                receive = group.irecv(np.empty((length, 2))[:, 1], None, length)
                group.send(np.ones(length), 0, length)
                assert receive.result() == 0
                assert group.all_reduce(length / 2) == length / 2
        assert checker.compared_count >= 9

    run_on_group(1, run_rank)


def test_calls_on_arrays_leak_no_references(run_on_group):
    def run_rank(group):
        x, out, matrix = np.ones(4), np.empty(4), np.ones((4, 2))
        column, swapped_array, counts, scalar = matrix[:, 0], np.ones(4, ">f8"), [4], np.float32(1.5)
        tracked_objects = x, out, column, swapped_array, counts, scalar, x.dtype, scalar.dtype
        tracked_objects += group._comm, group._comm.process
        tag = int("1000")  # not an immortal small integer
        for call in (
            group.barrier,
            lambda: group.all_reduce(x),
            lambda: group.all_reduce(column, out=out),
            lambda: group.all_reduce(swapped_array),
            lambda: group.all_reduce(scalar),
            lambda: (group.all_reduce(tag), group.all_reduce(np.int64(tag)), group.broadcast_object(tag)),
            lambda: group.submit(group.scan, 2.5).result(),
            lambda: group.all_gather(x, counts=counts),
            lambda: group.scatter(x, out, counts=counts),
            lambda: group.submit(group.all_to_all, x, out).result(),
            lambda: (group.send(x, 0, tag), group.probe(0, tag), group.recv(column, 0, tag)),
            lambda: (group.isend(column, 0, tag), group.irecv(out, None, None).result()),
            lambda: group.irecv(out).cancel(),
        ):
            assert_no_leaks(call, *tracked_objects, tag)
        short_output, wrong_counts = np.empty(3), [3]
        for call in (
            lambda: group.all_gather(x, short_output),
            lambda: group.submit(group.all_gather, x, counts=wrong_counts),
            lambda: group.all_reduce(scalar, "band"),
            lambda: group.all_reduce(x, "sum", out, None),
            lambda: group.send(x, tag),
            lambda: group.irecv(out, 0, scalar),
        ):
            assert_no_leaks(call, *tracked_objects, tag, short_output, wrong_counts, raises=(TypeError, ValueError))

    run_on_group(1, run_rank)


def test_a_scatter_leaks_no_references_on_every_rank(run_on_group):
    def run_rank(group):
        x, out = np.ones((2, 3)), np.empty(3)
        tracked_objects = x, out, group._comm
        assert_no_leaks(lambda: group.scatter(x, out), *tracked_objects)
        assert_no_leaks(lambda: group.submit(group.scatter, x).result(), *tracked_objects)

    run_on_group(2, run_rank)


def test_the_methods_of_a_communicator_leak_no_references(run_on_group):
    def run_rank(group):
        comm, x, keepalive, value = group._comm, np.ones(2, np.int64), object(), object()
        call, message = comm.builder.all_reduce(INT64, 2, "max"), comm.builder.recv(INT64, 2, 0, 0)

        def make_steps(error_type=None):
            if error_type:
                raise error_type
            yield call, x, x
            return value

        def raise_in_steps():
            comm.flush()  # the previous call's rejection
            comm.run_steps(make_steps(ValueError))

        def raise_in_hook(_):
            raise ValueError

        def inspect_pending_requests():
            barrier, receive = comm.add_ordering_barrier(), comm.post_message(message, x, keepalive, id)
            receive.add_completion_hook(int)
            assert (comm.list_collectives(ALL_REQUESTS), comm.list_messages(ALL_REQUESTS)) == ([barrier], [receive])
            comm.progress_once()
            comm.process.drain_messages()
            assert wait_any([None, receive], timeout=0) is None
            assert not receive.test() and receive.cancel() and barrier.cancel()

        def receive_probed_message():
            group.send(x, 0)
            probe = comm.post_message(message._replace(kind="mprobe"), None)
            probe.wait()
            comm.receive_matched(probe, message, x, id).result()

        # `run_call` takes (call, input, output, count multiplier, keepalive, value, finish hook). `id` is a no-op hook.
        tracked_objects = comm, comm.process, x, keepalive, value, call, raise_in_hook
        for function in (
            lambda: comm.run_call(call, x, x, 1, keepalive, value, id),
            lambda: comm.start_call(call, x, x, 1, keepalive, value).result(),
            lambda: comm.run_steps(make_steps()),
            lambda: comm.start_steps(make_steps(), id).result(),
            inspect_pending_requests,
            receive_probed_message,
        ):
            assert_no_leaks(function, *tracked_objects)
        for function in (
            raise_in_steps,
            lambda: comm.run_call(call, x, x, 1, keepalive, value, raise_in_hook),
            lambda: comm.post_message(message._replace(peer=1), x, keepalive, raise_in_hook),
        ):
            assert_no_leaks(function, *tracked_objects, raises=ValueError)
        comm.interrupt_group()
        for _ in "failed", "closed":
            assert_no_leaks(lambda: group.all_reduce(x, "max"), *tracked_objects, raises=RuntimeError)
            assert_no_leaks(lambda: comm.post_message(message, x, keepalive), *tracked_objects, raises=RuntimeError)
            group.close()

    run_on_group(1, run_rank, new_group=True)
