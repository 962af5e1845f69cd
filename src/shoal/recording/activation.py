"""Creating the process's one `InputRecorder`, which hashes or checks the input of every call."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.core.environment import get_flag
from shoal.health.monitor import log

if TYPE_CHECKING:
    from shoal.recording.files import RankFiles
    from shoal.recording.recorder import InputRecorder

_recorders: list["InputRecorder"] = []
os.register_at_fork(after_in_child=_recorders.clear)


def get_recorder(global_rank: int, rank_count: int) -> "InputRecorder | None":
    """Return the recorder, or None unless SHOAL_RECORD or SHOAL_CHECK_FINITE is set. Only the first call creates it."""
    # `shoal run` learns that a rank has joined a job from the removal of this file.
    if marker_path := os.environ.pop("SHOAL_UNUSED_MARKER", None):
        with suppress(OSError):
            Path(marker_path).unlink()
    checks_finite, is_recording = get_flag("SHOAL_CHECK_FINITE", default=False), get_flag("SHOAL_RECORD", default=False)
    if not _recorders and (checks_finite or is_recording):
        from shoal.recording.recorder import InputRecorder

        files = _create_files(global_rank, rank_count) if is_recording else None
        _recorders.append(InputRecorder(files, checks_finite))
    return next(iter(_recorders), None)


def _create_files(global_rank: int, rank_count: int) -> "RankFiles | None":
    from shoal.recording.files import RankFiles

    directory = Path(os.environ.pop("SHOAL_RECORD")).expanduser().absolute()  # removed, so that no child inherits it
    try:
        return RankFiles(directory, global_rank, rank_count)
    except FileExistsError as error:
        # `shoal run` sets this variable if the directory had no record, so an earlier process of this rank wrote it.
        if os.environ.get("SHOAL_RECORD_CHECKED") == str(directory):
            log.warning("shoal records only the first process of rank %d, and not this one", global_rank)
            return None
        raise FileExistsError(
            f"SHOAL_RECORD={directory}: {error.filename} exists, and is never overwritten. Use another directory"
        ) from None
    except OSError as error:
        raise OSError(error.errno, f"SHOAL_RECORD={directory}: {error.strerror}") from None
