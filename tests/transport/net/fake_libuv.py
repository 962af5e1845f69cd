"""A fake ProcessGroupGloo that is as strict as libuv's transport, which Gloo uses on macOS.

A message must be exactly as long as its receive. Work that is in progress must not be freed. A timeout closes nothing,
and a wait must not block, since a broken connection would never end the wait.
"""

import weakref
from collections import defaultdict, deque
from types import SimpleNamespace


class FakeWork:
    def __init__(self, tensor):
        self.data, self.copied_bytes = tensor.numpy().view("u1"), 0

    def wait(self, timeout):
        if self.copied_bytes < len(self.data):
            assert timeout.total_seconds() < 1, "this wait could block forever"
            raise RuntimeError("Timed out")


class FakeLibuvNetwork:
    """Bytes move only in `copy_next_bytes`, which copies one more chunk into each matched receive, in order."""

    def __init__(self):
        self._sends, self._receives = defaultdict(deque), defaultdict(deque)

    def create_group(self, rank):
        def start_work(queue, tensors):
            queue.append(weakref.ref(work := FakeWork(*tensors)))
            return work

        return SimpleNamespace(
            send=lambda tensors, peer, tag: start_work(self._sends[rank, peer, tag], tensors),
            recv=lambda tensors, peer, tag: start_work(self._receives[peer, rank, tag], tensors),
        )

    def copy_next_bytes(self):
        for key, sends in self._sends.items():
            if sends and (receives := self._receives[key]):
                send, receive = sends[0](), receives[0]()
                assert send and receive, "work was freed while it was in progress"
                assert len(send.data) == len(receive.data), "a message is not as long as its receive"
                chunk = slice(send.copied_bytes, send.copied_bytes + max(5000, len(send.data) // 3))
                receive.data[chunk] = send.data[chunk]
                send.copied_bytes = receive.copied_bytes = chunk.stop
                if send.copied_bytes >= len(send.data):
                    sends.popleft()
                    receives.popleft()
