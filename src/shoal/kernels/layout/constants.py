"""Properties of the machine, and the `StatusCode` values that kernels (compiled functions) return."""

import platform
import sys

from shoal.kernels.layout.value_types import Nanoseconds, StatusCode

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")  # otherwise AArch64, as `abi_checks` verifies
IS_LINUX = sys.platform == "linux"
WORD_BYTES, CACHE_LINE_BYTES, PAGE_BYTES = 8, 64, 4096
MAX_CPUS = 1024  # the capacity of glibc's affinity masks
NO_TIMEOUT_NS = Nanoseconds(1 << 62)

RAISED = StatusCode(-1)  # an exception is set
OK = StatusCode(0)
# The results of a kernel that makes progress. Callers compare them, and merge two with `max`, so their order matters.
BLOCKED = StatusCode(0)  # nothing could progress
PROGRESSED = StatusCode(1)
DONE = StatusCode(2)
FAILED = StatusCode(3)  # a rank has marked the group as failed
MISMATCHED = StatusCode(4)  # the ranks have made different calls
UNMAPPED = StatusCode(5)  # a peer's array in shared memory lies beyond the range that this process has mapped
