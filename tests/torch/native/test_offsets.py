"""The search for the field offsets in torch's C++ structures, which the decoder (a compiled argument parser) reads."""

import ctypes

import pytest
import torch
import torch.distributed as dist

from shoal.torch.native import argument_layout, offsets


def test_the_decoder_can_read_the_installed_torch():
    assert argument_layout.get_decoder_unavailable_reason() is None
    assert set(offsets.find_option_ranges(dist.ReduceOptions)) == {"asyncOp", "reduceOp", "rootRank", "timeout"}


def create_options_type(address, owner_address):
    """Return a class whose instances start with `address` and `owner_address`, like a pybind11 instance."""

    class FakeOptions(complex):  # A complex stores two 8-byte fields right after the object header.
        asyncOp = True

        def __new__(cls):
            addresses = (ctypes.c_int64 * 2)(address, owner_address)
            return super().__new__(cls, *(ctypes.c_double * 2).from_buffer(addresses))

    return FakeOptions


def test_a_structure_that_cannot_be_validated_is_rejected_without_a_crash():
    unrelated_memory = ctypes.create_string_buffer(512)
    address = ctypes.addressof(unrelated_memory)
    for options_type, message in [
        (object, "too small"),
        (create_options_type(address, 0), "instance layout of pybind11"),
        (create_options_type(8, 8), "at 0x8 cannot be read"),
        (create_options_type(address, address), "FakeOptions.asyncOp was found at 0 offsets"),
    ]:
        with pytest.raises(offsets.LayoutError, match=message):
            offsets.find_option_ranges(options_type)
        assert argument_layout.create_argument_layout(options_type) is None


def test_a_missing_dlpack_api_is_reported_as_the_reason_that_the_decoder_is_unavailable(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    assert "DLPack" in argument_layout.get_decoder_unavailable_reason()
