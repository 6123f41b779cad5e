"""`verify` names every damaged tensor, in bounded memory, and says what it could not check."""

import copyreg
import gzip
import io
import zipfile

import numpy as np
import pytest

import ptfmt
from tests.support.archives import unzipped, zipped
from tests.support.cases import CASES
from tests.support.memory import traced
from tests.support.samples import DISTRIBUTED, MODEL, SAMPLES, STATE, fixture, index_of
from tests.support.saving import saved
from tests.support.skeletons import file_of

W, B = (array.tobytes() for array in STATE.values())


def spoiled(file, *parts):
    for part in parts:
        assert file.count(part) == 1
        file = file.replace(part, part[:-1] + bytes([part[-1] ^ 1]))
    return file


def culprits(report):
    return [problem.tensor for problem in report.problems]


@pytest.mark.parametrize("label", ["zip", "outer_tar", "torchscript", "pt2", "distributed", "npz"])
def test_each_damaged_tensor_is_named_once(label):
    whole, one, both = (ptfmt.verify(spoiled(SAMPLES[label], *p)) for p in ([], [B], [W, B]))
    assert whole and whole.ok and whole.verified[:2] == ["w", "b"] and not whole.unverified
    assert not one and not one.ok and culprits(one) == ["b"] and "w" in one.verified
    assert culprits(both) == ["w", "b"]
    assert all(type(p) is ptfmt.CorruptError and "CRC" in str(p) for p in both.problems)


@pytest.mark.parametrize("label", ["legacy", "tar", "pickle", "safetensors", "sharded"])
def test_a_format_without_checksums_is_unverified(label):
    report = ptfmt.verify(SAMPLES[label])
    assert report.ok and not report.verified
    assert report.unverified == list(ptfmt.open(SAMPLES[label]))


def test_so_is_a_file_written_with_checksums_off():
    report = ptfmt.verify(CASES / "valid" / "containers" / "no_crc.pt")
    assert report.ok and not report.verified and len(report.unverified) == 2


@pytest.mark.parametrize("label", ["zip", "deflate", "zip_lzma", "torchscript", "pt2", "npz"])
def test_damage_to_any_record_is_found(label):
    file = SAMPLES[label]
    for entry in zipfile.ZipFile(io.BytesIO(file)).infolist():
        lengths = np.frombuffer(file, "<u2", 2, entry.header_offset + 26)
        at = entry.header_offset + 30 + int(lengths.sum()) + entry.compress_size // 2
        if entry.file_size > 2:  # the bits that pad a tiny deflate stream mean nothing
            damaged = file[:at] + bytes([file[at] ^ 4]) + file[at + 1 :]
            assert len(ptfmt.verify(damaged).problems) == 1, entry.filename


@pytest.mark.needs("distributed")
def test_each_name_has_its_own_problem_beside_dask(monkeypatch):
    from tblib.pickling_support import pickle_exception  # Dask has it copy every exception.

    monkeypatch.setitem(copyreg.dispatch_table, ptfmt.CorruptError, pickle_exception)
    tied = np.arange(50.0)
    report = ptfmt.verify(spoiled(saved({"first": tied, "again": tied}), tied.tobytes()))
    assert culprits(report) == ["first", "again"]


def test_every_name_of_a_shared_storage_is_given_among_many_tensors():
    tied, bare = np.arange(50.0), ptfmt.Storage.from_array(np.arange(9) + 77)
    state = {f"w{n}": np.full(5, n + 0.5) for n in range(40)}
    file = saved({"first": tied, **state, "again": tied, "bare": bare})
    report = ptfmt.verify(spoiled(file, tied.tobytes(), state["w17"].tobytes(), bare.read()))
    assert culprits(report) == ["first", "w17", "again", "bare"]
    assert len(report.verified) == 39


def test_big_endian_storages_are_checked_as_they_are_stored():
    path = CASES / "valid" / "containers" / "big_endian_float64.pt"
    (stored,) = (data for name, data in unzipped(path.read_bytes()).items() if "/data/" in name)
    assert ptfmt.verify(path).verified
    assert culprits(ptfmt.verify(spoiled(path.read_bytes(), stored))) == list(ptfmt.open(path))


def test_one_bad_shard_leaves_the_others_checked(tmp_path):
    shards = {"1.bin": spoiled(MODEL, B), "2.bin": MODEL[:900], "3.bin": b"<html>"}
    for name, data in shards.items():
        (tmp_path / name).write_bytes(data)
    index = index_of(w="1.bin", b="1.bin", absent="1.bin", cut="2.bin", page="3.bin")
    (tmp_path / "model.index.json").write_bytes(index)
    report = ptfmt.verify(tmp_path / "model.index.json")
    assert sorted(culprits(report)) == ["absent", "b", "cut", "page"]
    assert report.verified == ["w"]


def test_a_distributed_file_that_is_cut_short(tmp_path):
    (tmp_path / ".metadata").write_bytes(DISTRIBUTED[".metadata"])
    (tmp_path / "__0_0.distcp").write_bytes(DISTRIBUTED["__0_0.distcp"][:-1])
    assert not ptfmt.verify(tmp_path).ok


def test_a_wrappers_checksum_counts_too():
    legacy = fixture("legacy.pt")
    assert not ptfmt.verify(spoiled(zipped({"model.pt": legacy}), W)).ok
    assert not ptfmt.verify(spoiled(gzip.compress(legacy, 0), W)).ok
    assert not ptfmt.verify(spoiled(SAMPLES["sharded"], W)).ok


def test_a_file_that_does_not_open_is_reported_but_another_kind_of_file_raises(tmp_path):
    (tmp_path / "cut.pt").write_bytes(MODEL[:-30])
    (problem,) = ptfmt.verify(tmp_path / "cut.pt").problems
    assert (problem.tensor, problem.file) == (None, str(tmp_path / "cut.pt"))
    with pytest.raises(ptfmt.NotACheckpointError):
        ptfmt.verify(b"some text")
    with pytest.raises(ptfmt.LimitError):
        ptfmt.verify(MODEL, limits=ptfmt.Limits(zip_entries=1))
    with pytest.raises(FileNotFoundError):
        ptfmt.verify(tmp_path / "absent.pt")


@pytest.mark.filterwarnings("error")
def test_a_skeleton_passes_only_when_it_is_sealed(tmp_path):
    path, zeros = tmp_path / "model.pt", np.zeros((4, 3), np.float32)
    ptfmt.create({name: ptfmt.empty((4, 3), "float32") for name in "ab"}, path)
    with ptfmt.open(path, "r+") as skeleton:
        skeleton["a"], skeleton["b"][:3] = zeros, zeros[:3]
    (problem,) = ptfmt.verify(path).problems
    assert (type(problem), problem.tensor) == (ptfmt.NoDataError, "b")
    with ptfmt.open(path, "r+") as skeleton:
        skeleton["b"][3] = zeros[3]
    (problem,) = ptfmt.verify(path).problems
    assert "never finalized" in str(problem)
    assert not ptfmt.verify(file_of(path).read_bytes()).ok  # a copy, which has no journal
    ptfmt.finalize(path)
    assert ptfmt.verify(path).verified == ["a", "b"]  # zeros that are real data


@pytest.mark.parametrize("method", [None, zipfile.ZIP_DEFLATED])
def test_memory_does_not_grow_with_a_tensor_and_progress_adds_up(method, tmp_path):
    file = saved({"large": np.zeros(48 << 20, np.uint8), "small": np.ones(3)})
    (tmp_path / "model.pt").write_bytes(file if method is None else zipped(unzipped(file), method))
    reports = []
    with traced() as memory:
        report = ptfmt.verify(tmp_path / "model.pt", progress=lambda *pair: reports.append(pair))
    assert report.verified == ["large", "small"]
    assert memory.peak < 12 << 20
    assert reports[-1][0] == reports[-1][1] > 48 << 20
