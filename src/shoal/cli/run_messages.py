"""The messages of `shoal run`: usage errors, the cause of a failed start, and the report of the ranks' exits."""

import errno
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from shoal.core.errors import format_ranks
from shoal.launch.output import wait_until_writable, write_all
from shoal.launch.tracker import RankExit

_SHEBANG_MAX_BYTES = 256  # Linux reads no more of a script's first line


def print_message(message: str) -> None:
    """Print `message` to stderr. After a stop signal such as SIGTERM, drop it if stderr stays blocked."""
    with suppress(OSError):  # if stderr is closed, the exit code still reports the failure
        if wait_until_writable(2):
            write_all(2, os.fsencode(f"shoal run: {message}\n"))


def reject_usage(message: str) -> NoReturn:
    print_message(message)
    sys.exit(2)


def read_first_line(path: str) -> bytes:
    """Return the start of the first line of the file `path`, which is empty if the file cannot be read."""
    with suppress(OSError), Path(path).open("rb") as file:
        return file.readline(_SHEBANG_MAX_BYTES)
    return b""


def describe_start_error(error: OSError, executable: str) -> str:
    """Describe the `error` from starting `executable`. An errno alone does not identify an invalid `#!` line."""
    if error.filename != executable:
        return f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}"
    first_line = read_first_line(executable)
    if error.errno == errno.ENOENT and (shebang := re.match(r"#![ \t]*([^ \t\n]+)", os.fsdecode(first_line))):
        advice = ". Convert its CRLF line endings to LF" if shebang[1].endswith("\r") else ""
        return f"{error.strerror}\n  Its first line names the interpreter {shebang[1]!r}{advice}."
    if error.errno == errno.ENOEXEC and not first_line.startswith(b"\x7fELF"):
        return f"{error.strerror}\n  A script must start with #! and its interpreter, not with {first_line[:20]!r}."
    return f"{error.strerror}"


def report_exits(exits: list[RankExit]) -> int:
    """Report the failed `exits`, which list the root cause first. Return its exit code as a shell would compute it."""
    if excluded_exits := [rank_exit for rank_exit in exits if rank_exit.is_excluded]:
        print_message(
            f"the job went on without {_format_exit_ranks(excluded_exits)}: {'; '.join(map(str, excluded_exits))}"
        )
    if forced_exits := [rank_exit for rank_exit in exits if rank_exit.is_forced]:
        print_message(f"stopped {_format_exit_ranks(forced_exits)}, which did not exit within the grace period")
    failures = [rank_exit for rank_exit in exits if rank_exit.code and not rank_exit.is_excluded]
    if not failures:
        return 0
    root_cause = failures[0]
    later_failures = [failure for failure in failures[1:] if not failure.is_forced]
    if all(map(_is_caused_by_stop_signal, failures)):
        print_message(f"the job was stopped by {signal.Signals(root_cause.stop_signal).name}")
    elif later_failures and not root_cause.stop_signal:
        print_message(f"{root_cause}; {_format_exit_ranks(later_failures)} failed after it")
    else:
        root_cause = next(failure for failure in failures if not _is_caused_by_stop_signal(failure))
        print_message(str(root_cause))
    return root_cause.code if root_cause.code > 0 else 128 - root_cause.code


def _format_exit_ranks(exits: list[RankExit]) -> str:
    return format_ranks(sorted(rank_exit.rank for rank_exit in exits))


def _is_caused_by_stop_signal(failure: RankExit) -> bool:
    has_signal_code = failure.code in (-failure.stop_signal, 128 + failure.stop_signal)
    return bool(failure.stop_signal and (has_signal_code or failure.is_forced or failure.upstream_failure))
