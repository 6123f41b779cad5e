"""`create`, assignment and `finalize`, when nothing goes wrong but the caller's input."""

import errno
import io
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptfmt
from ptfmt._filling import assignment
from tests.support.arrays import ml_cases, random_array
from tests.support.cases import VALID_CASES
from tests.support.marks import sparse_files, symlinks
from tests.support.memory import traced
from tests.support.saving import saved, to_torch, torch_saved
from tests.support.skeletons import (
    BLANK,
    DATA,
    B,
    W,
    assert_sealed,
    file_of,
    fill,
    journal_of,
    lines_of,
    logs_of,
    plain,
)


def test_a_new_skeleton_has_torchs_bytes(path):
    assert file_of(path).read_bytes() == saved(DATA, name="model", skip_data=True)


def test_torchs_skeleton_is_filled_and_sealed(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes((VALID_CASES / "skeleton" / "unfilled.pt").read_bytes())
    data = ptfmt.load(VALID_CASES / "skeleton" / "filled.pt", assume_complete=True)
    with ptfmt.open(path, "r+") as ck:
        assert ck.missing() == ["w", "b"]
        ck["w"], ck["b"] = data["w"], data["b"]
    assert path.read_bytes() == (VALID_CASES / "skeleton" / "filled.pt").read_bytes()
    ptfmt.finalize(path)
    assert path.read_bytes() == saved(data)
    assert zipfile.ZipFile(path).testzip() is None


@pytest.mark.torch
@pytest.mark.parametrize("maker", ["ptfmt", "torch", "torch without CRCs"])
def test_a_finalized_skeleton_equals_torchs_save(torch, tmp_path, maker):
    from torch.utils.serialization import config

    data = {
        "large": random_array((3, 3 << 20), "uint8"),  # several spans, hashed on threads
        "like a descriptor": np.frombuffer(b"PK\x07\x08abcdefgh", np.uint8).copy(),
        "zeros": np.zeros(5, np.float32),
        "nothing": np.zeros((1, 3), np.float32)[:0],
        "half": random_array((4, 4), "bfloat16"),
    }
    path, reports = tmp_path / "archive.pt", []
    if maker == "ptfmt":
        ptfmt.create({name: ptfmt.empty(a.shape, a.dtype) for name, a in data.items()}, path)
    else:
        crcs = config.patch({"save.compute_crc32": maker == "torch"})
        with crcs, torch.serialization.skip_data():
            torch.save(to_torch(torch, data), path)
    with ptfmt.open(path, "r+") as ck:
        for name in reversed(data):
            ck[name] = data[name]
    ptfmt.finalize(path, progress=lambda *report: reports.append(report))
    assert path.read_bytes() == torch_saved(torch, to_torch(torch, data))
    assert reports == sorted(reports)  # how many there are depends on which thread did the work
    assert reports[-1][0] == reports[-1][1] > data["large"].nbytes


SHAPE = (4, 5, 6)
ends = st.none() | st.integers(-6, 6)
items = st.builds(slice, ends, ends, st.sampled_from([1, 1, 2, -1, -3])) | st.integers(-4, 3)
indices = st.tuples(st.sampled_from([(), (None,), (...,)]), st.lists(items, max_size=3)).map(
    lambda pair: (*pair[0], *pair[1])
)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(indices, st.sampled_from(["C", "F", "swapped", "zero"])), max_size=5),
    indices,
    st.permutations(range(3)),
)
def test_assignment_writes_and_records_just_what_numpy_would(tmp_path_factory, steps, asked, axes):
    path = tmp_path_factory.mktemp("fill") / "model.pt"
    expected = np.zeros([SHAPE[a] for a in axes], np.int16).transpose(np.argsort(axes))
    filled = np.zeros(SHAPE, bool)
    layout = ptfmt.save({"x": expected}, path, skip_data=True)
    blank, start = path.read_bytes(), layout.tensors["x"].offset
    with ptfmt.open(path, "r+") as ck:
        for seed, (index, form) in enumerate(steps):
            block = random_array(expected[index].shape, "int16", seed) * np.int16(form != "zero")
            expected[index], filled[index] = block, True
            dtype, order = ">i2" if form == "swapped" else "i2", "F" if form == "F" else "C"
            ck["x"][index] = np.array(block, dtype, order=order)
            if seed % 2:
                ck.flush()
        assert ck["x"].is_filled(asked) == filled[asked].all()
    stored = expected.transpose(axes).tobytes()
    assert path.read_bytes() == blank[:start] + stored + blank[start + len(stored) :]
    with ptfmt.open(path) as ck:
        assert ck.missing() == ([] if filled.all() else ["x"])
        for index in (asked, *(index for index, _ in steps)):
            assert ck["x"].is_filled(index) == filled[index].all()
            if filled[index].all():
                assert np.array_equal(ck["x"][index], expected[index])
            else:
                with pytest.raises(ptfmt.NoDataError):
                    ck["x"][index]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(3, 700_000), (70_000, 6)])
def test_shards_larger_than_one_block(tmp_path, shape, order):
    data, half = {"x": random_array(shape, "float32")}, shape[1] // 2
    ptfmt.create({"x": ptfmt.empty(shape, "float32")}, path := tmp_path / "model.pt")
    with ptfmt.open(path, "r+") as ck:
        for index in (np.s_[:, half:], np.s_[:, :half]):
            ck["x"][index] = np.array(data["x"][index], order=order)
    assert len(lines_of(path, "fill")) == 2
    ptfmt.finalize(path)
    assert_sealed(path, data)


@sparse_files
def test_filling_takes_no_memory_for_the_tensor(tmp_path):
    ptfmt.create({"x": ptfmt.empty((1 << 20, 1 << 10), "float32")}, tmp_path / "model.pt")
    with ptfmt.open(tmp_path / "model.pt", "r+") as ck:
        with traced() as memory:
            ck["x"][:8192] = 1.5  # 32 MiB
        assert ck["x"][8191, -1] == 1.5
    assert memory.peak < 4 << 20


def dense_parts(holder):
    if isinstance(holder, ptfmt.Tensor):
        return [holder]
    return [dense for part in holder._parts().values() for dense in dense_parts(part)]


def case_paths():
    tiers = ("dense", "views", "sparse", "quantized", "nested")
    paths = [path for tier in tiers for path in sorted((VALID_CASES / tier).glob("*.pt"))]
    # Signed views are not assigned to, bare storages have no name, and a skeleton has no values.
    unfit = ("conj", "neg", "storage", "skeleton")
    return [p for p in paths if not any(word in p.stem for word in unfit)]


@pytest.mark.slow
@pytest.mark.parametrize("case", case_paths(), ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_a_clone_of_any_kind_of_tensor_can_be_filled_by_name(case, tmp_path):
    clone = tmp_path / "model.pt"
    with ptfmt.open(case) as source:
        layout = ptfmt.save(source.tree, clone, skip_data=True)
        if not any(r.nbytes for r in layout.records if r.name.startswith("data/")):
            assert clone.read_bytes() == plain(source.tree)
            return
        with ptfmt.open(clone, "r+") as ck:
            for name in ck.missing():
                for part, data in zip(*map(dense_parts, (ck[name], source[name])), strict=True):
                    part[...] = data
            assert ck.missing() == []
        ptfmt.finalize(clone)
        assert ptfmt.verify(clone).ok
        with ptfmt.open(clone) as ck:
            for name in source:
                for part, data in zip(*map(dense_parts, (ck[name], source[name])), strict=True):
                    if data.device != "meta":
                        assert part.raw().tobytes() == data.raw().tobytes()


def test_composite_tensors_with_reserved_parts(tmp_path):
    def build(make):
        return {
            "sparse": ptfmt.SparseTensor(make(np.int64([[0, 2]])), make(W[0, :2].copy()), (4,)),
            "quantized": ptfmt.QuantizedTensor(make(np.arange(4, dtype=np.int8)), 0.5, 1),
            "jagged": ptfmt.JaggedTensor(make(W), np.array([0, 2, 6])),
        }

    path, data = tmp_path / "model.pt", build(lambda array: array)
    layout = ptfmt.create(build(lambda array: ptfmt.empty(array.shape, array.dtype)), path)
    assert {"sparse.indices", "quantized.stored", "jagged.values"} <= layout.tensors.keys()
    with ptfmt.open(path, "r+") as ck:
        ck["sparse"].values[...] = data["sparse"].values
        assert ck.missing() == ["sparse", "quantized", "jagged"] and not ck["sparse"].is_filled()
        with pytest.raises(ptfmt.NoDataError):
            ck["sparse"].to_dense()
        ck["sparse"].indices[...] = data["sparse"].indices
        ck["quantized"].stored[...] = data["quantized"].stored
        ck["jagged"].values[...] = W
        assert ck.missing() == [] and ck["sparse"].is_filled()
    ptfmt.finalize(path)
    assert_sealed(path, data)


def test_tied_weights_and_views_are_filled_through_any_name(tmp_path):
    def build(weight):
        turned = ptfmt.Tensor.from_storage(weight.storage, "float32", (8, 6), (1, 8))
        row = ptfmt.Tensor.from_storage(weight.storage, "float32", 8, storage_offset=40)
        return {"embed": weight, "head": weight, "turned": turned, "row": row}

    ptfmt.create(build(ptfmt.empty(W.shape, W.dtype)), path := tmp_path / "model.pt")
    with ptfmt.open(path, "r+") as ck:
        ck["turned"][:, 3:] = W.T[:, 3:]
        assert ck.missing() == ["embed", "head", "turned"]
        ck["head"][:3] = W[:3]
        assert ck.missing() == []
    ptfmt.finalize(path)
    whole = ptfmt.Tensor.from_storage(ptfmt.Storage.from_array(W), "float32", W.shape)
    assert_sealed(path, build(whole))


def test_a_bare_storage_must_be_filled_too(tmp_path):
    ptfmt.create({"raw": ptfmt.Storage.empty(4)}, path := tmp_path / "model.pt")
    with pytest.raises(ptfmt.NoDataError, match="'raw'"):
        ptfmt.finalize(path)
    with ptfmt.open(path, "r+") as ck:
        ptfmt.Tensor.from_storage(ck.tree["raw"], "uint8", 4)[:] = [1, 2, 3, 4]
    ptfmt.finalize(path)
    assert ptfmt.load(path)["raw"].read() == b"\1\2\3\4"


def test_arrays_are_written_by_create_and_then_left_alone(tmp_path):
    ptfmt.create({**BLANK, "b": B}, path := tmp_path / "model.pt")
    with ptfmt.open(path, "r+") as ck:
        assert ck.missing() == ["w"] and np.array_equal(ck["b"], B)
        with pytest.raises(ptfmt.UnsupportedError, match=r"'b'.*already has its data"):
            ck["b"] = B
        ck["w"] = W
    ptfmt.finalize(path)
    assert_sealed(path)


def test_with_nothing_reserved_create_is_a_save(path):
    ptfmt.create(DATA, path)
    assert_sealed(path)
    ptfmt.finalize(path)
    assert_sealed(path)


@pytest.mark.parametrize(
    ("name", "index", "value", "error", "words"),
    [
        ("w", 0, np.ones(7, np.float32), ptfmt.UnsupportedError, r"'w'.*\(8,\).*\(7,\)"),
        ("w", ..., W[0], ptfmt.UnsupportedError, "only a single number is broadcast"),
        ("w", ..., W.T, ptfmt.UnsupportedError, "shape"),
        ("w", ..., W.astype(float), ptfmt.UnsupportedError, "float32 values, not 'float64'"),
        ("w", ..., W.view(np.int32), ptfmt.UnsupportedError, "not 'int32'"),
        ("w", ..., np.float64(1), ptfmt.UnsupportedError, "not 'float64'"),
        ("w", ..., ptfmt.tensor(W.astype(float)), ptfmt.UnsupportedError, "not 'float64'"),
        ("w", ..., ptfmt.empty(W.shape, W.dtype), ptfmt.NoDataError, "reserved"),
        ("w", ..., np.ma.array(W), ptfmt.UnsupportedError, "mask"),
        ("w", ..., 1e300, ptfmt.UnsupportedError, "cannot hold"),
        ("w", ..., 1j, ptfmt.UnsupportedError, "cannot hold"),
        ("w", ..., None, ptfmt.UnsupportedError, "expected an array"),
        ("w", ..., "1", ptfmt.UnsupportedError, "expected an array"),
        ("b", ..., 1.5, ptfmt.UnsupportedError, "cannot hold"),
        ("b", ..., 1 << 63, ptfmt.UnsupportedError, "cannot hold"),
        ("b", slice(2), [1, [2]], ptfmt.UnsupportedError, "regular"),
        ("w", slice(2), [W[:2], W[:2, :3]], ptfmt.UnsupportedError, "regular"),
        ("w", 6, W[0], IndexError, "out of range"),
        ("w", (0, 0, 0), 1, IndexError, "3 indices"),
        ("w", slice(4, 8), W[:4], ptfmt.UnsupportedError, "shape"),
        ("w", [0, 1], W[:2], ptfmt.UnsupportedError, "integers, slices"),
        ("w", W > 0, 1, ptfmt.UnsupportedError, "integers, slices"),
        ("v", ..., W, KeyError, "v"),
    ],
)
def test_bad_input_raises_before_anything_is_written(path, name, index, value, error, words):
    before = file_of(path).read_bytes()
    with ptfmt.open(path, "r+") as ck, pytest.raises(error, match=words):
        ck[name][index] = value
    assert file_of(path).read_bytes() == before and not logs_of(path)


@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        ("bfloat16", 1.5, b"\xc0\x3f" * 2),
        *ml_cases(lambda ml: [("bfloat16", np.array([1, -2], ml.bfloat16), b"\x80\x3f\x00\xc0")]),
        ("float16", float("inf"), b"\x00\x7c" * 2),
        ("uint64", (1 << 64) - 1, b"\xff" * 16),
        ("bool", [True, False], b"\1\0"),
        ("complex64", 1j, b"\0\0\0\0\0\0\x80\x3f" * 2),
        ("complex64", np.array([1j, 1j], ">c8"), b"\0\0\0\0\0\0\x80\x3f" * 2),
        ("float4_e2m1fn_x2", np.array([0x21, 0x43], np.uint8), b"\x21\x43"),
    ],
)
def test_numbers_lists_and_packed_bits(tmp_path, dtype, value, stored):
    ptfmt.create(ptfmt.empty(2, dtype), tmp_path / "x.pt")
    with ptfmt.open(tmp_path / "x.pt", "r+") as ck:
        ck[""] = value
        assert ck[""].storage.read() == stored


def test_an_expanded_tensor_takes_only_repeated_values(tmp_path):
    expanded = ptfmt.Tensor.from_storage(ptfmt.Storage.empty(32), "float32", (6, 8), (0, 1))
    ptfmt.create(expanded, tmp_path / "x.pt")
    with ptfmt.open(tmp_path / "x.pt", "r+") as ck:
        with pytest.raises(ptfmt.UnsupportedError, match="expanded"):
            ck[""] = W
        assert ck.missing() == [""]
        ck[""] = np.tile(W[2], (6, 1))
        assert np.array_equal(ck[""][5], W[2])


@pytest.mark.parametrize("largest", [64, 1 << 20])
def test_a_lazy_tensor_is_streamed_in_and_its_damage_is_not(path, monkeypatch, largest):
    monkeypatch.setattr(assignment, "_MAX_READ", largest)
    damaged = plain().replace(W[5].tobytes(), W[4].tobytes())
    with ptfmt.open(path, "r+") as ck:
        with pytest.raises(ptfmt.CorruptError, match="CRC"), ptfmt.open(damaged) as source:
            ck["w"] = source["w"]
        assert not ck["w"].is_filled(0)
        with ptfmt.open(plain()) as source:
            ck["w"], ck["b"] = source["w"], source["b"]
    ptfmt.finalize(path)
    assert_sealed(path)


def test_only_a_local_skeleton_opens_for_writing(path, tmp_path):
    with ptfmt.open(path) as ck, pytest.raises(ptfmt.UnsupportedError, match=r"mode 'r\+'"):
        ck["w"] = W
    for f in (file_of(path).read_bytes(), io.BytesIO(file_of(path).read_bytes())):
        with pytest.raises(ptfmt.UnsupportedError, match="local file"):
            ptfmt.open(f, "r+")
    ptfmt.save(DATA, sealed := tmp_path / "sealed.pt")
    with ptfmt.open(sealed, "r+") as ck:
        assert ck.missing() == [] and not ck["w"].numpy().flags.writeable
        with pytest.raises(ptfmt.UnsupportedError, match=r"sealed\.pt.*unseal"):
            ck["w"] = W
    assert not journal_of(sealed).exists()
    for target in (io.BytesIO(), "memory://model.pt", os.devnull):
        with pytest.raises(ptfmt.UnsupportedError, match="local file"):
            ptfmt.create(BLANK, target)


def test_a_closed_skeleton_takes_nothing(path):
    with ptfmt.open(path, "r+") as ck:
        pass
    for use in (lambda: ck.__setitem__("w", W), ck.missing, ck.flush, ck["w"].is_filled):
        with pytest.raises(ValueError, match="closed"):
            use()
    ck.close()
    assert "no data" in repr(ck["w"])


@symlinks
def test_a_symlink_shares_its_targets_journal(path, tmp_path):
    (link := tmp_path / "latest.pt").symlink_to(path)
    fill(link, "w")
    fill(path, "b")
    ptfmt.finalize(link)
    assert_sealed(path)


@pytest.mark.parametrize("natively", [True, False])
@sparse_files
def test_preallocate_claims_the_disk(tmp_path, monkeypatch, natively):
    if not natively:
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    blank, path = {"x": ptfmt.empty(4 << 20, "uint8")}, tmp_path / "model.pt"
    ptfmt.create(blank, path, preallocate=True)
    assert file_of(path).stat().st_blocks * 512 >= 4 << 20
    assert file_of(path).read_bytes() == saved(blank, name="model", skip_data=True)


def test_preallocating_too_much_keeps_the_old_skeleton(path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill(path, "w")
    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(OSError, match="No space"):
        ptfmt.create(BLANK, path, preallocate=True)
    fill(path, "b")
    ptfmt.finalize(path)
    assert os.listdir(path.parent) == ["model.pt"]
    assert_sealed(path)


def test_a_composite_tensor_names_the_parts_to_fill(path):
    rows = ptfmt.JaggedTensor(ptfmt.empty(W.shape, W.dtype), np.array([0, 2, 6]))
    ptfmt.create({"rows": rows}, path)
    with ptfmt.open(path, "r+") as ck, pytest.raises(ptfmt.UnsupportedError, match="'values'"):
        ck["rows"] = W


@pytest.mark.torch
def test_torchs_own_dtypes_devices_and_tensors(torch, path):
    w = torch.arange(6, dtype=torch.bfloat16)
    ptfmt.create({"w": ptfmt.empty(w.shape, w.dtype, device=torch.device("cuda", 1))}, path)
    with ptfmt.open(path, "r+") as ck:
        assert ck["w"].device == "cuda:1"
        ck["w"] = w
    ptfmt.finalize(path)
    assert torch.equal(torch.load(path, "cpu")["w"], w)
