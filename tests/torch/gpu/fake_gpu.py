"""A fake GPU: CPU tensors that report `is_cuda`, copies deferred until a stream waits, and Gloo in place of NCCL."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from shoal.torch.integration import private_api

c10d = torch._C._distributed_c10d


class FakeGpuTensor(torch.Tensor):
    is_cpu, is_cuda = False, True
    __torch_function__ = torch._C._disabled_torch_function_impl


def mark_as_gpu(tensor):
    return torch.Tensor._make_subclass(FakeGpuTensor, tensor) if tensor.is_sparse else tensor.as_subclass(FakeGpuTensor)


class Stream:
    """A stream whose operations run only when something waits for them, so that a missing wait gives a wrong result."""

    def __init__(self, waits_for_kernels=False):
        self.queued, self.completed_count, self.waits_for_kernels = deque(), 0, waits_for_kernels

    def record_event(self):
        return Event(self, self.completed_count + len(self.queued))

    def wait_event(self, event):
        event.synchronize()
        if self.waits_for_kernels:
            wait(event.kernels, 60)

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, stream, position):
        self.stream, self.position, self.kernels = stream, position, list(Device.kernels)

    def synchronize(self):
        while self.stream.completed_count < self.position:
            self.stream.queued.popleft()()
            self.stream.completed_count += 1

    def query(self):
        return all(kernel_future.done() for kernel_future in self.kernels)


class Device:
    """A fake `device.Device`. The class attributes hold the current test's settings and recorded calls."""

    communicators = ()

    @classmethod
    def reset_state(cls, uuid):
        for communicator in cls.communicators:  # shoal reports no deadlock while a `queue` thread is alive
            communicator.queue.shutdown(wait=False)
        cls.uuid, cls.unavailable_reason, cls.is_capturing_graph = uuid, None, False
        cls.is_asynchronous = False  # whether a launch returns before its kernel has run
        cls.graph_deleted = threading.Event()
        cls.graph_deleted.set()
        cls.current_stream = Stream()
        cls.communicators, cls.kernels, cls.streams, cls.pinned_sizes = [], [], [], []

    def __init__(self, torch_device):
        self.torch_device = torch_device

    @classmethod
    def get_current(cls):
        return cls(torch.device("cpu"))

    def get_uuid(self):
        return self.uuid

    def get_library_unavailable_reason(self):
        return self.unavailable_reason

    def is_capturing(self):
        return self.is_capturing_graph

    def has_graphs(self):
        return not self.graph_deleted.is_set()

    def synchronize(self):
        wait_for_kernels()

    def create_stream(self, priority=0):
        assert len(self.streams) < 32, "torch has 32 streams per priority, and would reuse one"
        self.streams.append(Stream(waits_for_kernels=priority < 0))  # the stream that copies NCCL's messages
        return self.streams[-1]

    def get_current_stream(self):
        return self.current_stream

    def use_stream(self, stream):
        # CPU operators in the `with` block run immediately, so the stream's queued operations must run first.
        stream.synchronize()
        return nullcontext()

    def record_stream(self, tensor, stream):
        pass

    def allocate_pinned(self, nbytes):
        self.pinned_sizes.append(nbytes)
        return torch.full((nbytes,), 0xEE, dtype=torch.uint8)  # not zero, so that reading unwritten memory is detected

    def start_copy(self, target, source, stream):
        stream.queued.append(torch.inference_mode()(partial(target.copy_, source)))

    def create_future(self):
        return torch.futures.Future()

    def connect(self, store, rank, ranks, name, timeout):
        self.communicators.append(Communicator(store, rank, len(ranks)))
        return self.communicators[-1]


def wait_for_kernels():
    """Wait until every kernel has run or has been aborted, as `torch.cuda.synchronize()` does."""
    for kernel_future in Device.kernels:
        kernel_future.result(60)


class Communicator:
    """A fake `ProcessGroupNCCL`. Kernels run in order, and an unmatched kernel blocks until an abort."""

    def __init__(self, store, rank, size):
        self._store, self._rank, self._size = dist.PrefixStore("kernels", store), rank, size
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))
        self.queue, self._messages = ThreadPoolExecutor(1), None
        self.aborting, self.aborted = threading.Event(), threading.Event()
        self.is_shut_down, self.launched_kernels, self.error = False, [], c10d.ErrorType.SUCCESS

    def allreduce(self, tensors, opts):
        return self._launch_reduction("allreduce", self._gloo.allreduce, opts, tensors[0], tensors)

    def reduce(self, tensors, opts):
        # On a non-root rank, Gloo modifies the input and NCCL does not.
        tensors = tensors if opts.rootRank == self._rank else [tensors[0].clone()]
        return self._launch_reduction("reduce", self._gloo.reduce, opts, tensors[0], tensors)

    def reduce_scatter_single(self, output, tensor, opts):
        reduce_scatter = private_api.get_single_tensor_method(self._gloo, "reduce_scatter")
        return self._launch_reduction("reduce_scatter", reduce_scatter, opts, output, output, tensor)

    def broadcast(self, tensors, opts):
        return self._launch_kernel(f"broadcast {tensors[0].nbytes}", lambda: self._gloo.broadcast(tensors, opts).wait())

    def all_gather_single(self, output, tensor, opts):
        gather = private_api.get_single_tensor_method(self._gloo, "all_gather")
        return self._launch_kernel(f"all_gather {tensor.nbytes}", lambda: gather(output, tensor, opts).wait())

    def alltoall_base(self, *args):
        return self._launch_kernel("all_to_all", lambda: self._gloo.alltoall_base(*args).wait())

    def send(self, tensors, peer, tag):
        self._messages.append(("send", tensors))

    def recv(self, tensors, peer, tag):
        self._messages.append(("recv", tensors))

    def _start_coalescing(self):
        self._messages = []

    def _end_coalescing(self):
        messages, self._messages = self._messages, None

        def run_kernel():
            for work in [getattr(self._gloo, kind)(tensors, 1 - self._rank, 0) for kind, tensors in messages]:
                work.wait()

        kinds_by_sender = ("recv", "send") if self._rank else ("send", "recv")  # so that both ranks' signatures match
        sizes = [[tensors[0].nbytes for kind, tensors in messages if kind == expected] for expected in kinds_by_sender]
        return self._launch_kernel(f"messages {sizes}", run_kernel)

    def get_error(self):
        return self.error

    def set_timeout(self, timeout):
        self.timeout = timeout

    def abort(self):
        """Block while a captured graph exists, and until the other communicators are being aborted, as NCCL does."""
        self.aborting.set()
        assert all(other.is_shut_down or other.aborting.wait(60) for other in Device.communicators)
        Device.graph_deleted.wait()
        self.aborted.set()

    def shutdown(self):
        self.queue.shutdown()
        Device.graph_deleted.wait()
        self.is_shut_down = True

    def _launch_reduction(self, name, method, opts, output, *args):
        def run_kernel():
            if is_average := opts.reduceOp == dist.ReduceOp.AVG:
                opts.reduceOp = dist.ReduceOp.SUM
            method(*args, opts).wait()
            if is_average:
                output.div_(self._size)

        assert output.is_contiguous() and not output.is_complex() and not opts.asyncOp
        return self._launch_kernel(f"{name} {output.nbytes}", run_kernel)

    def _launch_kernel(self, signature, run_kernel):
        self.launched_kernels.append(signature)
        keys = [f"{len(self.launched_kernels)} {signature} {rank}" for rank in range(self._size)]

        def run_after_peers():
            self._store.set(keys[self._rank], "")
            while not self._store.check(keys):
                if self.aborted.wait(0.002):
                    return
            run_kernel()

        Device.kernels.append(self.queue.submit(run_after_peers))
        if not Device.is_asynchronous:
            Device.kernels[-1].result()
        return Work(Device.kernels[-1])


class Work:
    """A fake NCCL `Work`. As under TORCH_NCCL_BLOCKING_WAIT=1, `wait` blocks the host."""

    def __init__(self, kernel_future):
        self.wait = partial(kernel_future.result, 20)

    def block_current_stream(self):
        pass
