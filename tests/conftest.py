import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.fixtures"]

# If a host has idle cores, shoal runs large asynchronous calls on its progress thread. A machine with two cores has
# none, so force that code path. Tests of the other path pass `spare_core=False`.
os.environ.setdefault("SHOAL_SPARE_CORE", "1")

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
