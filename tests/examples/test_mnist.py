import gzip
import re
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

from shoal.examples import mnist
from shoal.examples.digits import DataError, Samples, load_datasets

IMAGES_FILE, LABELS_FILE = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def encode_idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


@pytest.fixture
def data_directory(tmp_path):
    """A data set in which the row of a bright band encodes the label. The last batch holds one sample."""
    generator = np.random.default_rng(0)
    for split, count in [("train", 64 * 20 + 1), ("t10k", 101)]:
        labels = generator.integers(0, 10, count)
        images = generator.integers(0, 40, (count, 28, 28))
        for image, label in zip(images, labels, strict=True):
            image[4 + 2 * label : 6 + 2 * label] = 255
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(encode_idx(images))
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(encode_idx(labels))
    return tmp_path


def run_python(*args):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True)


@pytest.mark.parametrize(("rank_count", "sync"), [(None, "by-hand"), (2, "by-hand"), (2, "ddp")])
def test_training_converges_with_identical_weights_on_every_rank(data_directory, rank_count, sync):
    launcher = ["-m", "shoal", "run", "-n", rank_count] if rank_count else []
    options = ["--data", data_directory, "--epochs", 4, "--sync", sync]
    result = run_python(*launcher, "-m", "shoal.examples.mnist", *options)
    assert result.returncode == 0, result.stderr
    *_, progress_line, weights_line, accuracy_line = result.stdout.splitlines()
    assert "ms a step" in progress_line
    assert "bit-identical" in weights_line
    assert float(re.fullmatch(r"test accuracy: (\d\.\d{3})", accuracy_line)[1]) > 0.8


THREAD_LISTING_SOURCE = """
import pathlib
from shoal.examples import mnist

mnist.main()
print([name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")])
"""


def test_no_gloo_thread_remains_after_main_returns(data_directory):
    result = run_python(
        "-c", THREAD_LISTING_SOURCE, "--data", data_directory, "--epochs", 1, "--backend", "gloo", "--sync", "ddp"
    )
    assert result.returncode == 0 and "gloo" not in result.stdout.splitlines()[-1], result.stderr


def test_uneven_and_empty_local_batches_give_the_global_mean_gradient(run_on_torch):
    def run_rank(rank):
        torch.manual_seed(0)
        data = Samples(torch.randn(64, 1, 28, 28, dtype=torch.float64), torch.randint(10, (64,)))
        net = mnist.Net().double().eval()
        for wrap_model in (lambda net: net, torch.nn.parallel.DistributedDataParallel):
            model = wrap_model(net)
            for batch_size in (64, 2, 1):
                loss = torch.nn.functional.cross_entropy(net(data.images[:batch_size]), data.labels[:batch_size])
                expected = torch.autograd.grad(loss, net.parameters())
                net.zero_grad()
                mnist.compute_gradients(model, data, torch.arange(batch_size))
                actual = [parameter.grad for parameter in net.parameters()]
                torch.testing.assert_close(actual, list(expected), rtol=0, atol=1e-12)

    run_on_torch(3, run_rank)


def test_weights_that_differ_only_in_the_sign_of_a_zero_are_not_identical(run_on_torch):
    def run_rank(rank):
        torch.manual_seed(0)
        net = mnist.Net()
        assert mnist.has_identical_weights(net)
        net[0].bias.data[0] = -0.0 if rank == 2 else 0.0
        assert not mnist.has_identical_weights(net)

    run_on_torch(3, run_rank)


def test_the_network_has_the_expected_parameter_count_and_output_shape():
    assert sum(parameter.numel() for parameter in mnist.Net().parameters()) == 21_840
    assert mnist.Net()(torch.zeros(3, 1, 28, 28)).shape == (3, 10)


def test_the_default_digits_are_shuffled_normalised_and_split():
    train_set, test_set = load_datasets()
    assert (len(train_set.labels), len(test_set.labels)) == (4000, 1000)
    assert test_set.labels.bincount(minlength=10).min() > 70
    assert abs(train_set.images.mean()) < 0.05
    assert abs(train_set.images.std() - 1) < 0.05


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "name", [IMAGES_FILE, f"{IMAGES_FILE}.gz", "train-images.idx3-ubyte", "train-images.idx3-ubyte.gz"]
)
def test_a_file_loads_gzipped_or_not_under_any_common_name(data_directory, name, encode):
    expected, _ = load_datasets(data_directory)
    data = (data_directory / IMAGES_FILE).read_bytes()
    (data_directory / IMAGES_FILE).unlink()
    (data_directory / name).write_bytes(encode(data))
    assert torch.equal(load_datasets(data_directory)[0].images, expected.images)


@pytest.mark.parametrize(
    ("name", "corrupt_data", "cause"),
    [
        (IMAGES_FILE, lambda data: b"", "truncated"),
        (IMAGES_FILE, lambda data: data[:-1], "truncated"),
        (IMAGES_FILE, lambda data: data + b"\0", "corrupt"),
        (IMAGES_FILE, lambda data: gzip.compress(data)[:-100], "truncated"),
        (IMAGES_FILE, lambda data: gzip.compress(data)[:-8] + bytes(8), "corrupt gzip"),
        (IMAGES_FILE, lambda data: gzip.compress(data)[:10] + b"\xff" * 99, "corrupt gzip"),
        (IMAGES_FILE, lambda data: b"<html>Not Found</html>", "not an IDX file"),
        (IMAGES_FILE, lambda data: encode_idx(np.zeros((5, 32, 32))), "32x32"),
        (LABELS_FILE, lambda data: encode_idx(np.zeros(5)), "5 labels for the 1281 images"),
        (LABELS_FILE, lambda data: data[:-1] + b"\x0a", "label 10"),
    ],
)
def test_a_corrupt_file_is_named_with_the_cause(data_directory, name, corrupt_data, cause):
    (data_directory / name).write_bytes(corrupt_data((data_directory / name).read_bytes()))
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        load_datasets(data_directory)


def test_a_missing_file_ends_the_program_with_a_message_that_names_it(data_directory, monkeypatch):
    (data_directory / LABELS_FILE).unlink()
    monkeypatch.setattr(sys, "argv", ["mnist", "--data", str(data_directory)])
    with pytest.raises(SystemExit, match=re.escape(f"error: {data_directory / LABELS_FILE}: no such file")):
        mnist.main()
