"""Reading the arguments of `@pytest.mark.ranks`."""

import operator

import pytest

RANK_COUNT_PARAMETER = "shoal_rank_count"  # the plugin parametrizes a test with it if the marker has several counts


class MarkerError(ValueError):
    """A `ranks` marker is invalid."""


def parse_rank_counts(item: pytest.Item) -> list[int]:
    """Return the distinct counts of the closest `ranks` marker of `item`, or an empty list if it has none."""
    marker = item.get_closest_marker("ranks")
    if not marker:
        return []
    try:
        rank_counts = [operator.index(count) for count in marker.args]
    except TypeError:
        rank_counts = []
    if marker.kwargs or min(rank_counts, default=0) < 1:
        arguments = [*map(repr, marker.args), *(f"{name}={value!r}" for name, value in marker.kwargs.items())]
        expected = "one or more positive integers, as in ranks(4) or ranks(2, 4)"
        raise MarkerError(f"@pytest.mark.ranks takes {expected}, but got ranks({', '.join(arguments)})")
    return list(dict.fromkeys(rank_counts))


def get_rank_count(item: pytest.Item) -> int:
    """Return the number of ranks on which `item` runs, or 0 if it has no `ranks` marker."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if RANK_COUNT_PARAMETER in parameters:
        return parameters[RANK_COUNT_PARAMETER]
    rank_counts = parse_rank_counts(item)
    if len(rank_counts) > 1:
        location = "a test function, class or module, and not on a pytest.param or a unittest.TestCase"
        raise MarkerError(f"@pytest.mark.ranks{tuple(rank_counts)} has several counts, which works only on {location}")
    return rank_counts[0] if rank_counts else 0
