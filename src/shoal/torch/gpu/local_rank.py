"""A note for the error of a script that uses LOCAL_RANK as a GPU index on a host with more ranks than GPUs."""

import os
import re
import sys
from types import TracebackType

import torch

# torch's error messages for an index that is out of range: from CUDA, from Python, from `torch.load` and from c10d.
_INVALID_DEVICE = re.compile(r"invalid device|device.* out of range|device_count\(\) is", re.IGNORECASE)


def install_exception_hook() -> None:
    """Add a note with the fix to an uncaught invalid-device error, if LOCAL_RANK is at least the GPU count."""
    previous_hook = sys.excepthook

    def handle_exception(cls: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        if _INVALID_DEVICE.search(str(error)) and 0 < (device_count := torch.cuda.device_count()) <= local_rank:
            error.add_note(
                f"shoal: LOCAL_RANK is {local_rank}, but torch.cuda.device_count() is {device_count}. To share a GPU, "
                "call torch.cuda.set_device(LOCAL_RANK % torch.cuda.device_count()) first, and use that index."
            )
        previous_hook(cls, error, traceback)

    sys.excepthook = handle_exception
