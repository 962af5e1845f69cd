"""The C++ MNIST trainer in `examples/cpp`."""

import gzip
import re

import numpy as np
import pytest

IMAGES_FILE = "train-images-idx3-ubyte"


@pytest.fixture(scope="module")
def trainer_path(programs_directory):
    return programs_directory / "example/mnist"


@pytest.fixture
def data_directory(tmp_path):
    """The row of a bright band encodes the label. Only the labels are gzipped, and the last batch has one sample."""
    for split, count in [("train", 64 * 20 + 1), ("t10k", 101)]:
        labels = np.arange(count) % 10
        images = 255 * (np.indices((count, 28, 28))[1] // 2 - 2 == labels[:, None, None])
        files = [("images-idx3-ubyte", images, open), ("labels-idx1-ubyte.gz", labels, gzip.open)]
        for name, array, open_file in files:
            with open_file(tmp_path / f"{split}-{name}", "wb") as file:
                file.write(np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.astype("u1").tobytes())
    return tmp_path


def test_two_ranks_match_the_loss_of_one_rank_and_converge(run_command, trainer_path, data_directory):
    epoch_count = 3
    serial_run = run_command(trainer_path, data_directory, epoch_count)
    distributed_run = run_command(trainer_path, data_directory, epoch_count, rank_count=2)
    assert distributed_run.returncode == serial_run.returncode == 0, distributed_run.stderr + serial_run.stderr
    expected_loss, loss = (float(re.search(r"loss (\S+)", run.stdout)[1]) for run in (serial_run, distributed_run))
    assert loss == pytest.approx(expected_loss, rel=0.01)  # of the first epoch
    assert float(re.search(r"test accuracy: (\S+)", distributed_run.stdout)[1]) > 0.8


@pytest.mark.parametrize(
    ("corrupt_data", "cause"),
    [
        (None, "no such file"),
        (lambda data: data[:-1], "truncated, with"),
        (lambda data: data[:6], "truncated in the middle of its header"),
        (lambda data: gzip.compress(data)[:-20], "truncated in the middle of its gzip stream"),
        (lambda data: b"<html>" + data, "not an IDX file"),
    ],
)
def test_a_missing_or_corrupt_file_is_named_in_the_error(
    run_command, trainer_path, data_directory, corrupt_data, cause
):
    path = data_directory / IMAGES_FILE
    if corrupt_data:
        path.write_bytes(corrupt_data(path.read_bytes()))
    else:
        path.unlink()
    completed = run_command(trainer_path, data_directory)
    assert completed.returncode == 1
    assert f"error: {path}: {cause}" in completed.stderr
