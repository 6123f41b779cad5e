"""`Writer`."""

import argparse
import datetime
import gc
import io
import os
import pickle
import sys
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import random_array, same_bits
from tests.support.cases import VALID_CASES
from tests.support.marks import threads
from tests.support.processes import forks, in_child, status_of
from tests.support.skeletons import BLANK, B, W

ARRAYS = {f"layer.{n}": random_array((n % 4, 3), "float32", n) for n in range(60)}
ARRAYS |= {"large": random_array((3, 1 << 20), "int16"), "turned": W.T, "gaps": W[::2, ::3]}


def write(f, entries, **options):
    with ptfmt.Writer(f, **options) as writer:
        for name, value in entries.items():
            writer[name] = value


def test_entries_load_in_order(tmp_path):
    write(tmp_path / "x.pt", {**ARRAYS, "more": {"step": 3, "pair": [B, B]}})
    loaded = ptfmt.load(tmp_path / "x.pt")
    assert list(loaded) == [*ARRAYS, "more"]
    assert all(same_bits(loaded[name], array) for name, array in ARRAYS.items())
    assert loaded["more"]["step"] == 3 and loaded["more"]["pair"][0] is loaded["more"]["pair"][1]
    assert zipfile.ZipFile(tmp_path / "x.pt").testzip() is None


@pytest.mark.torch
@pytest.mark.parametrize("alignment", [64, 4096])
def test_torch_reads_it_in_every_mode(torch, tmp_path, monkeypatch, alignment):
    from torch.utils.serialization import config

    path, weight = tmp_path / "x.pt", ptfmt.tensor(W, parameter=True)
    write(path, {**ARRAYS, "p": weight, "q": weight}, alignment=alignment)
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")  # torch checks its computed offsets
    for safe, mmap, calculate in [(1, 0, 0), (0, 0, 0), (1, 1, 0), (1, 1, 1)]:
        with config.patch({"load.calculate_storage_offsets": bool(calculate)}):
            loaded = torch.load(path, weights_only=bool(safe), mmap=bool(mmap))
        assert all(same_bits(loaded[name].numpy(), array) for name, array in ARRAYS.items())
        assert type(loaded["q"]) is torch.nn.Parameter
    with ptfmt.open(path) as ck:
        for name, meta in torch.load(path, "meta", weights_only=True).items():
            assert meta.untyped_storage()._checkpoint_offset == ck[name].storage.file_offset


@threads
def test_a_pipe_gets_the_same_bytes(tmp_path):
    write(tmp_path / "archive.pt", ARRAYS)
    ends = os.pipe()
    with open(ends[0], "rb") as source, ThreadPoolExecutor(1) as pool:
        received = pool.submit(source.read)
        with open(ends[1], "wb") as pipe:
            write(pipe, ARRAYS)
        assert received.result() == (tmp_path / "archive.pt").read_bytes()


def test_each_value_is_written_at_once_and_let_go():
    file, buffer = io.BytesIO(), np.empty(4, np.int64)
    gc.disable()
    try:
        with ptfmt.Writer(file) as writer:
            for number in (11, 22):
                buffer[:] = number
                writer[str(number)] = buffer
                assert buffer.tobytes() in file.getvalue()
            alive = weakref.ref(buffer)
            del buffer
            assert alive() is None
    finally:
        gc.enable()
    loaded = ptfmt.load(file.getvalue())
    assert loaded["11"].tolist() == [11] * 4 and loaded["22"].tolist() == [22] * 4


def test_tensors_that_share_a_storage_in_a_file_go_on_sharing_it():
    file = io.BytesIO()
    with ptfmt.open(VALID_CASES / "views" / "base_and_transpose.pt") as ck:
        write(file, ck)
        first, second = ptfmt.load(file.getvalue()).values()
        assert np.shares_memory(first, second)
        assert all(map(np.array_equal, (first, second), ck.values()))


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        ("w", B, ptfmt.UnsupportedError, "'w'.*already written"),
        (1, B, ptfmt.UnsupportedError, "must be a str"),
        ("x", [B.astype(np.int8), object()], ptfmt.UnsupportedError, r"'x'.*\[1\]"),
        ("x", BLANK["w"], ptfmt.NoDataError, "reserved"),
    ],
)
def test_a_refused_entry_leaves_no_trace(name, value, error, words):
    file, clean, after = io.BytesIO(), io.BytesIO(), B.astype(np.int8)
    with ptfmt.Writer(file) as writer:
        writer["w"] = W
        with pytest.raises(error, match=words):
            writer[name] = value
        writer["after"] = after
    write(clean, {"w": W, "after": after})
    assert file.getvalue() == clean.getvalue()


def test_an_exception_discards_the_file(tmp_path):
    (path := tmp_path / "x.pt").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), ptfmt.Writer(path) as writer:
        writer["w"] = W
        raise KeyboardInterrupt
    abandoned = ptfmt.Writer(path)
    abandoned["w"] = W
    with pytest.warns(UserWarning, match=r"x\.pt was never closed"):
        del abandoned
    assert os.listdir(tmp_path) == ["x.pt"] and path.read_bytes() == b"old"


def test_a_failed_write_is_not_finished_even_if_it_is_caught(tmp_path):
    file = io.BytesIO()
    ptfmt.save(W, file)
    with ptfmt.open(file.getvalue().replace(W[5].tobytes(), W[4].tobytes())) as damaged:
        writer = ptfmt.Writer(tmp_path / "x.pt")
        with pytest.raises(ptfmt.CorruptError, match="CRC"):
            writer["w"] = damaged[""]
    with pytest.raises(ptfmt.UnsupportedError, match="discarded"):
        writer.close()
    assert os.listdir(tmp_path) == []


def test_closing(tmp_path):
    writer = ptfmt.Writer(tmp_path / "x.pt")
    assert not (tmp_path / "x.pt").exists()
    writer.close()
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer["w"] = W
    assert ptfmt.load(tmp_path / "x.pt") == {}


@threads
def test_threads_can_share_a_writer(tmp_path):
    with ptfmt.Writer(tmp_path / "x.pt") as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(writer.__setitem__, ARRAYS, ARRAYS.values()))
    loaded = ptfmt.load(tmp_path / "x.pt")
    assert all(same_bits(loaded[name], array) for name, array in ARRAYS.items())


@forks
def test_another_process_can_neither_write_nor_discard(tmp_path):
    def meddle():
        for use in (lambda: writer.__setitem__("b", B), writer.close):
            with pytest.raises(ptfmt.UnsupportedError, match=r"ptfmt\.create"):
                use()
        writer.__exit__(SystemExit, None, None)

    with ptfmt.Writer(tmp_path / "model.pt") as writer:
        assert status_of(in_child(meddle)) == 0
        with pytest.raises(ptfmt.UnsupportedError, match=r"ptfmt\.create"):
            pickle.dumps(writer)
        writer["w"] = W
    assert same_bits(ptfmt.load(tmp_path / "model.pt")["w"], W)


def test_a_big_endian_machine_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "byteorder", "big")
    with pytest.raises(ptfmt.UnsupportedError, match="little-endian"):
        ptfmt.Writer(tmp_path / "model.pt")
    assert not os.listdir(tmp_path)


def test_it_drops_foreign_objects_as_save_does():
    file = io.BytesIO()
    with ptfmt.Writer(file, drop_foreign=True) as writer:
        writer["args"] = argparse.Namespace(lr=0.1)
        with pytest.warns(UserWarning, match="no plain form: 'when'") as caught:
            writer["when"] = datetime.date(2020, 1, 1)
    assert ptfmt.load(file.getvalue()) == {"args": {"lr": 0.1}}
    assert caught[0].filename == __file__


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_empty_tensor_of_a_distributed_checkpoint(torch, tmp_path):
    from torch.distributed import checkpoint as dcp

    dcp.save({"e": torch.zeros(0, 3)}, checkpoint_id=tmp_path / "run", no_dist=True)
    with ptfmt.open(tmp_path / "run") as source, ptfmt.Writer(tmp_path / "o.pt") as writer:
        writer["e"] = source["e"]
    assert torch.load(tmp_path / "o.pt")["e"].shape == (0, 3)
