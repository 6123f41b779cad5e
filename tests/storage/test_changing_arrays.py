"""What `save` does with the caller's arrays: it trusts none to stay still, and keeps none."""

import gc
import io
import weakref
import zipfile

import numpy as np
import pytest

import ptfmt
from ptfmt._io.crc import crc_function
from ptfmt._storage import check
from ptfmt._zip import writer

KiB, MiB = 1 << 10, 1 << 20


def as_entry(state, path):
    with ptfmt.Writer(path) as entries:
        entries["x"] = state["x"]


def wrapped(state, path):
    ptfmt.save({"x": ptfmt.tensor(state["x"])}, path)


def to_a_stream(state, path):
    with open(path, "wb") as file:
        ptfmt.save(state, file)


def change_after_each_crc(array, monkeypatch):
    """This is the worst moment for another thread to pick."""
    real = crc_function()

    def crc32(data, value=0):
        crc = real(data, value)
        array[::64] += 1
        return crc

    monkeypatch.setattr(writer, "crc_function", lambda: crc32)
    monkeypatch.setattr(check, "crc32", crc32)


SIZES = [64, 128 * KiB, 128 * KiB + 4, 8 * MiB + 4]


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("save", [ptfmt.save, as_entry, wrapped, to_a_stream])
def test_the_crc_is_of_the_bytes_that_were_written(save, nbytes, tmp_path, monkeypatch):
    array = np.zeros(nbytes // 4, np.int32)
    change_after_each_crc(array, monkeypatch)
    save({"x": array}, tmp_path / "model.pt")
    assert array[0]
    with zipfile.ZipFile(tmp_path / "model.pt") as archive:
        assert archive.testzip() is None


@pytest.mark.needs("torch")
@pytest.mark.parametrize("nbytes", SIZES)
def test_so_it_is_for_a_tensor_of_torch(nbytes, tmp_path, monkeypatch):
    import torch

    array = np.zeros(nbytes // 4, np.int32)
    change_after_each_crc(array, monkeypatch)
    ptfmt.save({"x": torch.from_numpy(array)}, tmp_path / "model.pt")
    with zipfile.ZipFile(tmp_path / "model.pt") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("nbytes", SIZES)
def test_writing_an_entry_leaves_no_cycle_that_holds_it(nbytes):
    gc.disable()
    try:
        with ptfmt.Writer(io.BytesIO()) as entries:
            array = np.zeros(nbytes, np.uint8)
            alive = weakref.ref(array)
            entries["x"] = array
            del array
        assert alive() is None
    finally:
        gc.enable()
