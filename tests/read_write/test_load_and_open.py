"""`load` and `open`: inputs, names, checksums, mapping and lifetime."""

import io
import os
import pickle
import shutil
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import random_array, same_bits
from tests.support.cases import VALID_CASES
from tests.support.marks import memory_maps, threads
from tests.support.memory import traced
from tests.support.saving import saved

STATE = {f"w{n}": random_array((n, 3), "float32", n) for n in range(1, 21)}


@pytest.fixture
def path(tmp_path):
    ptfmt.save(STATE, tmp_path / "state.pt")
    return tmp_path / "state.pt"


def is_state(loaded):
    return list(loaded) == list(STATE) and all(map(same_bits, loaded.values(), STATE.values()))


class OnlyRead:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


def test_every_kind_of_input(path):
    data = path.read_bytes()
    after_junk = io.BytesIO(b"junk" + data)
    after_junk.seek(4)
    with path.open("rb") as buffered, path.open("rb", buffering=0) as raw:
        inputs = [path, str(path), data, bytearray(data), memoryview(data), io.BytesIO(data)]
        for f in (*inputs, buffered, raw, after_junk, OnlyRead(data)):
            assert is_state(ptfmt.load(f))
        assert not buffered.closed


def test_inputs_that_need_advice(path):
    with path.open() as text, pytest.raises(ptfmt.UnsupportedError, match="'rb'"):
        ptfmt.load(text)
    just_written = io.BytesIO()
    ptfmt.save(STATE, just_written)
    with pytest.raises(ptfmt.NotACheckpointError, match=r"seek\(0\)"):
        ptfmt.load(just_written)
    with pytest.raises(FileNotFoundError):
        ptfmt.load(path.with_name("absent.pt"))
    with pytest.raises(ptfmt.UnsupportedError, match=r"ptfmt\.open"):
        ptfmt.load(path, "meta")
    assert is_state(ptfmt.load(path, map_location="cpu", weights_only=True))


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("alignment", [1, 64, 4096])
def test_arrays_are_plain_writable_aligned_and_separate(tmp_path, mmap, alignment):
    ptfmt.save(STATE, tmp_path / "a.pt", alignment=alignment)
    loaded = ptfmt.load(tmp_path / "a.pt", mmap=mmap)
    assert is_state(loaded)
    for number, array in enumerate(loaded.values()):
        assert type(array) is np.ndarray and array.flags.aligned
        array[...] = number
    assert [set(array.flat) for array in loaded.values()] == [{n} for n in range(20)]
    assert is_state(ptfmt.load(tmp_path / "a.pt"))


@memory_maps
def test_a_load_takes_the_data_and_little_more(tmp_path):
    state = [np.ones(size, np.uint8) for size in [20_000_000] + [30_000] * 300]
    ptfmt.save(state, tmp_path / "a.pt", alignment=16384)
    for mmap, allowed in ((False, 29_000_000 + 6_000_000), (True, 6_000_000)):
        with traced() as memory:
            ptfmt.load(tmp_path / "a.pt", mmap=mmap)
        assert memory.peak < allowed


@pytest.mark.parametrize("size", [12, 300_000, 20_000_000])
def test_damage_names_its_tensor(tmp_path, size):
    state = {"model": {**STATE, "hit": np.zeros((2, size // 2), np.uint8).T}}
    data = bytearray(saved(state))
    data[ptfmt.plan(state).tensors["model.hit"].offset + size - 1] = 1
    ck = ptfmt.open(data)
    hit = ck["model.hit"]
    for read in (
        lambda: ptfmt.load(data),
        hit.numpy,
        lambda: hit.read_into(np.empty(hit.shape, np.uint8)),
        lambda: hit.read_into(np.empty(hit.shape, np.uint8, "F")),
        lambda: ptfmt.save(ck.tree, tmp_path / "copy.pt"),
    ):
        with pytest.raises(ptfmt.CorruptError, match=r"tensor 'model\.hit'.*CRC"):
            read()
    assert list(tmp_path.iterdir()) == []
    assert same_bits(ck["model.w3"].numpy(), STATE["w3"])
    assert ptfmt.load(data, verify=False)["model"]["hit"][-1, -1] == 1


def test_names():
    one = np.ones(1)
    ordered = OrderedDict(a=one)
    ordered.extra = one
    tagged = ptfmt.tensor(one, attrs={"scale": one})
    obj = {"a": {"b": one}, "a.b": one, 3: [0, (one,)], "o": ordered, "t": tagged, "n": 1}
    obj["loop"] = obj
    names = ["a.b", "a.b#2", "3.1.0", "o.a", "o.extra", "t", "t.scale"]
    assert list(ptfmt.open(saved(obj))) == list(ptfmt.plan(obj).tensors) == names
    assert list(ptfmt.open(saved(one))) == [""]
    assert len(ptfmt.open(saved({"epoch": 1}))) == 0


def test_load_keeps_sharing_and_cycles():
    inner = []
    shared = (np.arange(3), inner)
    obj = [shared, shared, {ptfmt.tensor(np.ones(2)): "a tensor as a key"}]
    inner += [obj, (np.arange(2),)]
    loaded = ptfmt.load(saved(obj))
    assert loaded[0] is loaded[1] and loaded[0][1][0] is loaded
    assert type(loaded[0][0]) is type(loaded[0][1][1][0]) is np.ndarray
    assert [key.numpy().tolist() for key in loaded[2]] == [[1, 1]]


@threads
def test_reads_survive_replacement_but_not_closing(path):
    with ptfmt.open(path) as ck:
        ptfmt.save({"other": np.zeros(9999)}, path)
        with ThreadPoolExecutor(4) as pool:
            assert is_state(dict(zip(ck, pool.map(np.asarray, ck.values()), strict=True)))
    assert ck["w2"].shape == (2, 3)
    with pytest.raises(ValueError, match="closed"):
        ck["w2"].numpy()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_no_descriptor_is_left_open(path):
    before = len(os.listdir("/proc/self/fd"))
    ptfmt.load(path)
    ptfmt.open(path).close()
    assert ptfmt.open(path)["w1"].numpy().shape == (1, 3)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_pickled_tensor_knows_its_file(path):
    with ptfmt.open(path, shared=True) as ck:
        message = pickle.dumps(ck["w20"])
    assert len(message) < 2000
    assert same_bits(pickle.loads(message).numpy(), STATE["w20"])
    ptfmt.save({name: -array for name, array in STATE.items()}, path)
    with pytest.raises(ptfmt.CorruptError, match="changed after it was opened"):
        pickle.loads(message).numpy()


def test_progress_counts_up_to_the_total(tmp_path):
    state = {**STATE, "large": np.zeros(30_000_000, np.uint8)}
    for work in (
        lambda progress: ptfmt.save(state, tmp_path / "a.pt", progress=progress),
        lambda progress: ptfmt.load(tmp_path / "a.pt", progress=progress),
    ):
        calls = []
        work(lambda *call, calls=calls: calls.append(call))
        assert calls == sorted(calls)
        assert calls[-1][0] == calls[-1][1] >= 30_000_000


def test_a_dtype_that_ml_dtypes_lacks(monkeypatch, tmp_path):
    monkeypatch.delattr(pytest.importorskip("ml_dtypes"), "float8_e5m3fnu", raising=False)
    monkeypatch.delitem(vars(ptfmt.DType("float8_e5m3fnu")), "numpy", raising=False)
    path = shutil.copy(VALID_CASES / "dtypes" / "float8_e5m3fnu.pt", tmp_path)
    with pytest.raises(ptfmt.UnsupportedError, match=r"ml_dtypes>=0\.7"):
        ptfmt.load(path)
    with ptfmt.open(path) as ck, open(path, "rb") as file:
        assert saved(ck.tree) == file.read()


def test_errors_can_be_pickled():
    error = pickle.loads(pickle.dumps(ptfmt.CorruptError("bad", file="a\x1b.pt", tensor="w")))
    assert (type(error), str(error)) == (ptfmt.CorruptError, r"a\x1b.pt: tensor 'w': bad")


def test_a_bad_view_is_named_with_its_outer_keys():
    state = {"epoch": 1, "model": {"bias": np.ones(2), "weight": np.ones(77)}}
    file = saved(state).replace(b"K\x00KM\x85", b"K\x01KM\x85")  # the offset of 77 elements
    with pytest.raises(ptfmt.CorruptError, match="needs 624 bytes") as caught:
        ptfmt.load(file, verify=False)
    assert caught.value.tensor == "model.weight"
