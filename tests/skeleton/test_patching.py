"""After `unseal`, a fill and `finalize`, the file is a plain save, and no other record moved."""

import contextlib
import itertools
import os
import shutil
import zipfile
import zlib

import numpy as np
import pytest

import ptfmt
from ptfmt._io.crc import join_crcs
from tests.support.marks import posix, sparse_files
from tests.support.processes import forks
from tests.support.skeletons import (
    BLANK,
    DATA,
    B,
    W,
    assert_sealed,
    file_of,
    fill,
    folder_of,
    journal_of,
    killed_at,
    missing,
    plain,
)

NEWER = {**DATA, "b": -B}


@pytest.fixture
def sealed(tmp_path):
    ptfmt.save(DATA, tmp_path / "model.pt")
    return tmp_path / "model.pt"


def patch(path, **values):
    ptfmt.unseal(path, values)
    with ptfmt.open(path, "r+") as ck:
        for name, value in values.items():
            ck[name] = value
    assert ptfmt.finalize(path) is True


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def views(matrix):
    """Two column shards of one storage, a tie, and a last column that no tensor shows."""
    storage = ptfmt.Storage.from_array(matrix)
    left, right = (
        ptfmt.Tensor.from_storage(storage, "float32", (6, width), (8, 1), start)
        for start, width in ((0, 3), (3, 4))
    )
    return {"left": left, "right": right, "tied": left, "b": B}


def with_left(values):
    return views(np.hstack([values, W[:, 3:]]))


def test_a_tensor_is_unfilled_and_then_replaced(sealed):
    ptfmt.unseal(sealed, "b")
    with ptfmt.open(sealed) as ck:
        assert ck.missing() == ["b"] and np.array_equal(ck["w"], W)
        with pytest.raises(ptfmt.NoDataError):
            ck["b"].numpy()
    with pytest.raises(ptfmt.NoDataError, match="'b'"):
        ptfmt.finalize(sealed)
    with pytest.raises(ptfmt.UnsupportedError, match="already has its data"):
        fill(sealed, "w")
    fill(sealed, "b", data=NEWER)
    ptfmt.finalize(sealed)
    assert_sealed(sealed, NEWER)


@posix
def test_no_other_storage_is_read_or_written(tmp_path, monkeypatch):
    path, big = tmp_path / "model.pt", np.ones(1 << 20, np.float32)
    place = ptfmt.save({"a": big, "b": B, "c": big + 1}, path).tensors
    spans, status = [], path.stat()

    def watched(real, length):
        def call(descriptor, data, offset):
            if os.path.samestat(os.fstat(descriptor), status):
                spans.append((offset, offset + length(data)))
            return real(descriptor, data, offset)

        return call

    with monkeypatch.context() as patcher:
        for name, length in [("pread", int), ("pwrite", len), ("preadv", lambda b: len(b[0]))]:
            patcher.setattr(os, name, watched(getattr(os, name), length))
        patch(path, b=-B)
    # Opening any file reads a little from both of its ends.
    low, high = place["a"].offset + (1 << 17), place["c"].offset + big.nbytes - (1 << 17)
    between = [(start, stop) for start, stop in spans if stop > low and start < high]
    assert between
    assert all(place["a"].offset + big.nbytes <= start for start, _ in between)
    assert all(stop <= place["c"].offset for _, stop in between)
    assert_sealed(path, {"a": big, "b": -B, "c": big + 1})


def test_ties_go_together_and_other_views_stay(tmp_path):
    path = tmp_path / "model.pt"
    ptfmt.save(views(W), path)
    ptfmt.unseal(path, ["left"])
    moved = tmp_path / "copy" / "model.pt"
    shutil.copytree(tmp_path, moved.parent, ignore=shutil.ignore_patterns("copy"))
    with ptfmt.open(moved, "r+") as ck:
        assert ck.missing() == ["left", "tied"] and np.array_equal(ck["right"], W[:, 3:7])
        ck["tied"] = -W[:, :3]
    ptfmt.finalize(moved)
    assert_sealed(moved, with_left(-W[:, :3]))


def test_damage_elsewhere_keeps_its_old_crc(sealed):
    offset = ptfmt.plan(DATA, name="model").tensors["w"].offset
    flip(sealed, offset)
    patch(sealed, b=-B)
    assert [problem.tensor for problem in ptfmt.verify(sealed).problems] == ["w"]
    flip(sealed, offset)
    assert_sealed(sealed, NEWER)


def test_a_damaged_tensor_can_be_replaced(sealed):
    flip(sealed, ptfmt.plan(DATA, name="model").tensors["w"].offset)
    patch(sealed, w=W)
    assert_sealed(sealed)


def test_damage_to_what_would_be_kept_is_refused(tmp_path):
    path = tmp_path / "model.pt"
    flip(path, ptfmt.save(views(W), path, whole_storages=True).tensors["right"].offset)
    before = path.read_bytes()
    with pytest.raises(ptfmt.CorruptError, match=r"'left'.*damaged"):
        ptfmt.unseal(path, ["left"])
    assert path.read_bytes() == before and not journal_of(path).exists()


@pytest.mark.parametrize("heads", list(itertools.product([b"PK\7\x08", b"none"], repeat=3)))
def test_data_that_begins_like_a_descriptor(tmp_path, heads):
    kept, old, new = (np.frombuffer(head + b"12345", np.uint8).copy() for head in heads)
    ptfmt.save({"a": kept, "b": old}, tmp_path / "model.pt")
    patch(tmp_path / "model.pt", b=new)
    assert_sealed(tmp_path / "model.pt", {"a": kept, "b": new})


def test_a_record_whose_true_crc_is_zero(tmp_path):
    odd = np.frombuffer(b"\x9d\x0a\xd9\x6d", np.uint8)
    assert zlib.crc32(odd) == 0
    ptfmt.save({"odd": odd, "b": B}, tmp_path / "model.pt")
    patch(tmp_path / "model.pt", b=-B)
    assert_sealed(tmp_path / "model.pt", {"odd": odd, "b": -B})


@sparse_files
def test_past_four_gibibytes(tmp_path):
    path, crc = tmp_path / "model.pt", zlib.crc32(bytes(1 << 20))
    ptfmt.create({"zeros": ptfmt.empty(1 << 32, "uint8"), "b": B}, path)
    file_of(path).rename(path)
    shutil.rmtree(folder_of(path))
    crc = join_crcs([(crc, 1 << 20)] * 4096)
    with open(path, "r+b") as file:  # This seals the hole without reading it.
        start = file.seek(-2000, os.SEEK_END)
        file.seek(start + file.read().rindex(b"model/data/0") - 30)
        file.write(crc.to_bytes(4, "little"))
    patch(path, b=-B)
    with zipfile.ZipFile(path) as archive:
        assert crc == archive.getinfo("model/data/0").CRC
        assert archive.read("model/data/1") == (-B).tobytes()
        assert len(archive.read("model/.data/serialization_id")) == 40


def test_torchs_own_file_with_tensors_made_of_parts(torch, tmp_path):
    def state(n):
        base = torch.arange(12.0)
        base[4:8] *= n
        return {
            "graph": torch.sparse_coo_tensor([[0, n]], [1.0, n], (5,), check_invariants=True),
            "rows": torch.eye(3).mul(n).to_sparse_csr(),
            "middle": base[4:8],
            "all": base,
            "wide": torch.full((1, 2), n, dtype=torch.bfloat16).expand(3, 2),
            "kept": torch.ones(3),
        }

    path, wanted = tmp_path / "model.pt", tmp_path / "new" / "model.pt"
    wanted.parent.mkdir()
    torch.save(state(1), path)
    torch.save(state(2), wanted)
    ptfmt.unseal(path, ["graph", "rows.values", "middle", "wide"])
    with ptfmt.open(path, "r+") as ck, ptfmt.open(wanted) as new:
        assert ck.missing() == ["graph", "rows", "middle", "all", "wide"]
        assert ck["all"].missing() == [(slice(4, 8),)]
        ck["graph"].indices[...] = new["graph"].indices
        ck["graph"].values[...] = new["graph"].values
        ck["rows"].values[...] = new["rows"].values
        ck["middle"], ck["wide"] = new["middle"], 2
    ptfmt.finalize(path)
    assert path.read_bytes() == wanted.read_bytes()


def test_more_can_be_unsealed_and_progress_is_kept(sealed):
    ptfmt.unseal(sealed, ["b"])
    fill(sealed, "b", data=NEWER)
    ptfmt.unseal(sealed, ["w"])
    assert missing(sealed) == ["w"]
    fill(sealed, "w")
    ptfmt.unseal(sealed, ["w"])
    assert missing(sealed) == ["w"]
    fill(sealed, "w")
    ptfmt.finalize(sealed)
    assert_sealed(sealed, NEWER)


def test_what_create_wrote_can_be_unsealed(path):
    ptfmt.create({**BLANK, "b": B}, path)
    fill(path, "w")
    patch(path, b=-B)
    assert_sealed(path, NEWER)


def test_another_program_may_fill_it(sealed):
    ptfmt.unseal(sealed, ["b"])
    with open(file_of(sealed), "r+b") as file:
        file.seek(ptfmt.plan(DATA, name="model").tensors["b"].offset)
        file.write((-B).tobytes())
    ptfmt.finalize(sealed, assume_filled=True)
    assert_sealed(sealed, NEWER)


@posix
def test_a_reader_from_before_never_gets_a_mix(path):
    fill(path, "w")
    fill(path, "b")
    with ptfmt.open(path) as early:
        ptfmt.finalize(path)
        with ptfmt.open(path) as late:
            ptfmt.unseal(path, ["b"])
            fill(path, "b", np.s_[:2], NEWER)
            for ck in (early, late):
                with pytest.raises((ptfmt.CorruptError, ptfmt.NoDataError)):
                    ck["b"].numpy()
                with pytest.raises(ptfmt.CorruptError):
                    ck["b"][1:3]


def test_what_cannot_be_unsealed_changes_nothing(tmp_path):
    path, turned = tmp_path / "model.pt", ptfmt.tensor(np.ones(2, np.complex64))
    turned._conj = True
    tree = {"b": B, "meta": ptfmt.empty(2, "int8", device="meta"), "conj": turned, "step": 1}
    ptfmt.save(tree, path)
    for name, cause in [
        ("bb", "no tensor is named 'bb'"),
        ("step", "no tensor is named"),
        ("meta", "no storage"),
        ("conj", "conjugated"),
        (3, "must be a string"),
    ]:
        with pytest.raises(ptfmt.UnsupportedError, match=cause):
            ptfmt.unseal(path, ["b", name])
    ptfmt.unseal(path, [])
    assert_sealed(path, tree)
    np.savez(tmp_path / "other.npz", b=B)
    with pytest.raises(ptfmt.UnsupportedError, match="only a skeleton"):
        ptfmt.unseal(tmp_path / "other.npz", ["b"])
    with pytest.raises(IsADirectoryError, match="this is a folder"):
        ptfmt.unseal(tmp_path, ["b"])


@pytest.mark.slow
@forks
@pytest.mark.parametrize("in_two_calls", [False, True])
def test_a_kill_at_any_step_leaves_a_file_that_can_be_finished(tmp_path, in_two_calls):
    path, old, new = tmp_path / "model.pt", views(W), {**with_left(-W[:, :3]), "b": -B}
    wanted = plain(new)

    def work():
        if in_two_calls:
            ptfmt.unseal(path, ["b"])
        patch(path, left=-W[:, :3], b=-B)

    def state_of(ck, name):
        try:
            values = ck[name].numpy()
        except ptfmt.NoDataError:
            return "unfilled"
        if np.array_equal(values, old[name]):
            return "old"
        assert np.array_equal(values, new[name])
        return "new"

    outcomes = set()
    for step in itertools.count():
        shutil.rmtree(folder_of(path), ignore_errors=True)
        ptfmt.save(old, path, fsync=False)
        killed = killed_at(step, work)
        with ptfmt.open(path) as ck:
            assert state_of(ck, "right") == "old"
            outcome = state_of(ck, "left"), state_of(ck, "b")
        outcomes.add(outcome)
        if "old" in outcome:
            with contextlib.suppress(ptfmt.NoDataError):
                ptfmt.finalize(path)
            ptfmt.unseal(path, ["left", "b"])
        for name in missing(path):
            with ptfmt.open(path, "r+") as ck:
                ck[name] = np.asarray(new[name])
        ptfmt.finalize(path)
        assert path.read_bytes() == wanted and not folder_of(path).exists()
        if not killed:
            break
    assert outcomes >= {("old", "old"), ("unfilled", "unfilled"), ("new", "new")}
    assert ("old", "new") not in outcomes and ("unfilled", "old") not in outcomes


def test_the_name_is_absent_until_the_patch_is_sealed(sealed):
    ptfmt.unseal(sealed, ["b"])
    assert os.listdir(sealed.parent) == ["model.pt.partial"]


@posix
def test_a_file_with_another_hard_link_is_refused(sealed):
    os.link(sealed, sealed.with_name("backup.pt"))
    with pytest.raises(ptfmt.UnsupportedError, match="hard links"):
        ptfmt.unseal(sealed, ["b"])
    assert_sealed(sealed)


def test_later_damage_to_what_was_kept_makes_it_missing(tmp_path):
    path = tmp_path / "model.pt"
    offset = ptfmt.save(views(W), path, whole_storages=True).tensors["right"].offset
    ptfmt.unseal(path, ["left"])
    flip(file_of(path), offset)
    fill(path, "left", data={"left": -W[:, :3]})
    with pytest.raises(ptfmt.NoDataError, match="bytes of 'right' have changed"):
        ptfmt.finalize(path)
    fill(path, "right", data={"right": W[:, 3:7]})
    ptfmt.finalize(path)
    assert np.array_equal(ptfmt.load(path)["right"], W[:, 3:7])
