import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(scope="package")
def job(tmp_path_factory):
    from tests.torch.job import Job

    job = Job(tmp_path_factory.mktemp("stores"))
    yield job
    job.close()
