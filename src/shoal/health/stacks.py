"""Formatting this process's Python stacks, for an error message or for `shoal status`."""

import sys
import threading
import traceback
from types import FrameType

from shoal.core.threads import internal_thread_ids
from shoal.health.call_sites import library_file_cache

MAX_FRAME_COUNT, MAX_TEXT_LENGTH = 8, 8000


def format_stacks() -> str:
    """Return the innermost frames of each of the program's threads, starting with the main thread."""
    frames = sys._current_frames()
    threads = [thread for thread in threading.enumerate() if thread.ident in frames.keys() - internal_thread_ids]
    stacks = [_format_stack(frames[thread.ident or 0]) for thread in threads]
    titles = ["", *(f"Thread {thread.name!r}:\n" for thread in threads[1:])]
    return "".join(title + stack for title, stack in zip(titles, stacks, strict=False))[:MAX_TEXT_LENGTH]


def _format_stack(innermost_frame: FrameType) -> str:
    """Format `innermost_frame` and the user's frames. If the stack has no user frame, format the library frames."""
    frames = list(traceback.walk_stack(innermost_frame))
    user_frames = [(frame, line) for frame, line in frames[1:] if not library_file_cache[frame.f_code.co_filename]]
    if user_frames or not library_file_cache[innermost_frame.f_code.co_filename]:
        frames = [frames[0], *user_frames]
    return "".join(traceback.StackSummary.extract(reversed(frames[:MAX_FRAME_COUNT])).format())
