"""The options that SHOAL_PROFILE and SHOAL_TRACE set. A job that has neither never imports the profiler."""

import os
from pathlib import Path
from typing import Any, NamedTuple, Self

from shoal.core.environment import get_flag


class ProfileOptions(NamedTuple):
    """Whether to print a report, and the path of the trace, which is empty if none is requested."""

    prints_report: bool = False
    trace_path: str = ""

    @classmethod
    def from_environment(cls) -> Self:
        trace_path = str(Path(os.environ["SHOAL_TRACE"]).absolute()) if get_flag("SHOAL_TRACE", default=False) else ""
        return cls(get_flag("SHOAL_PROFILE", default=False), trace_path)

    @classmethod
    def merge_options(cls, rank_options: list[Any]) -> Self:
        """Merge the ranks' options, since a launcher may set the variables on only some ranks."""
        return cls(any(report for report, _ in rank_options), next((path for _, path in rank_options if path), ""))
