import pytest

from tests.torch.conftest import collect_ignore_glob, job  # noqa: F401


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
