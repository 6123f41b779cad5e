"""A local file that is rewritten in place while open gives an error, and never other bytes."""

import io
import json
import os
import pickle
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.storage.test_contract import CHECKED, UNCHECKED, KiB, pt, values_of
from tests.support.archives import tarred, unzip, zipped
from tests.support.faults import intercepted
from tests.support.marks import posix
from tests.support.safetensors_files import as_safetensors

LONG_AGO = 10**18


def shards(values):
    index = json.dumps({"weight_map": {"w": "one.safetensors"}}).encode()
    return {"model.safetensors.index.json": index, "one.safetensors": as_safetensors({"w": values})}


STORES = CHECKED | UNCHECKED | {"shards": shards}
del STORES["gzip"]  # It is copied as it is opened.
SIZES = [4 * KiB, 256 * KiB]  # These lie on both sides of a batch.


def write(contents, place):
    """As `torch.save` and `cp` do, it keeps each file's inode. It gives the paths of the files."""
    if isinstance(contents, dict):
        unzip(contents, place)
        return [place / name for name in contents]
    place.write_bytes(contents)
    return [place]


def write_old(contents, place):
    """A later write then shows in the times, however coarse the clock is."""
    paths = write(contents, place)
    for path in paths:
        os.utime(path, ns=(LONG_AGO, LONG_AGO))
    return paths


def saved(tensor):
    file = io.BytesIO()
    ptfmt.save(tensor, file)
    return ptfmt.load(file.getvalue())


def converted(tensor, folder):
    rows = ptfmt.Tensor.from_storage(tensor.storage, "float32", (2, 32), storage_offset=32)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        ptfmt.save({"w": rows}, f"{scratch}/view.pt")
        return ptfmt.load(f"{scratch}/view.pt")["w"]


# Each is a way to read, and the index of what it should give.
READS = {
    "rows": (lambda t, _: t[1:3], np.s_[1:3]),
    "a column": (lambda t, _: t[:, 3], np.s_[:, 3]),
    "listed rows": (lambda t, _: t[[5, 1]], [5, 1]),
    "numpy": (lambda t, _: t.numpy(), ...),
    "read_into": (lambda t, _: t.read_into(np.empty(t.shape, t.dtype, order="F")), ...),
    "save": (lambda t, _: saved(t), ...),
    "a saved view": (converted, np.s_[1:3]),
    "a derived tensor": (lambda t, _: saved(lazy.index(t, np.s_[2:4])), np.s_[2:4]),
}


def assert_all_give(values, tensor, folder):
    for name, (read, index) in READS.items():
        assert np.array_equal(read(tensor, folder), values[index]), name


def assert_all_refuse(tensor, folder):
    for name, (read, _) in READS.items():
        with pytest.raises(ptfmt.CorruptError, match="was changed after"):
            read(tensor, folder)
            pytest.fail(f"{name} did not notice")


@pytest.mark.slow
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("store", STORES)
def test_a_rewrite_of_the_same_size_is_noticed(store, nbytes, mmap, tmp_path):
    values, place = values_of(nbytes), tmp_path / "in"
    write_old(STORES[store](values), place)
    with ptfmt.open(place, mmap=mmap) as checkpoint:
        tensor = checkpoint["w"]
        assert_all_give(values, tensor, tmp_path)  # The storage is now known to be sound.
        write(STORES[store](-values), place)
        if "deflated" in store:  # The slices had it unpacked, and that copy still matches its CRC.
            assert_all_give(values, tensor, tmp_path)
        else:
            assert_all_refuse(tensor, tmp_path)


@pytest.mark.parametrize("verify", [True, False])
def test_an_unpacked_copy_never_vouches_for_new_bytes(verify, tmp_path):
    def deflated(values):  # Level 0 keeps the size, and so every offset.
        source, file = zipfile.ZipFile(io.BytesIO(pt(values))), io.BytesIO()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
            for name in source.namelist():
                archive.writestr(name, source.read(name))
        return file.getvalue()

    values, place = values_of(4 * KiB), tmp_path / "in"
    write_old(deflated(values), place)
    with ptfmt.open(place, verify=verify) as checkpoint:
        assert_all_give(values, checkpoint["w"], tmp_path)
        write(deflated(-values), place)
        assert_all_give(values, checkpoint["w"], tmp_path)


@pytest.mark.parametrize("store", ["pt", "safetensors", "legacy"])
@pytest.mark.parametrize("nbytes", [128 * KiB, 512 * KiB])
def test_a_rewrite_of_another_size_is_noticed(store, nbytes, tmp_path):
    place = tmp_path / "in"
    write(STORES[store](values_of(256 * KiB)), place)
    with ptfmt.open(place) as checkpoint:
        write(STORES[store](values_of(nbytes)), place)
        assert_all_refuse(checkpoint["w"], tmp_path)


@pytest.mark.parametrize("store", ["pt", "safetensors"])
def test_one_changed_byte_is_noticed_and_a_later_touch_does_not_hide_it(store, tmp_path):
    (path,) = write_old(STORES[store](values_of(256 * KiB)), tmp_path / "in")
    with ptfmt.open(path) as checkpoint:
        os.utime(path, ns=(LONG_AGO, LONG_AGO))
        with open(path, "r+b", buffering=0) as file:
            file.seek(checkpoint["w"].file_offset + 5000)
            file.write(b"!")
        assert_all_refuse(checkpoint["w"], tmp_path)
        path.touch()
        assert_all_refuse(checkpoint["w"], tmp_path)


@pytest.mark.parametrize("nbytes", SIZES)
def test_a_changed_byte_of_a_pt_is_noticed_though_the_times_are_those_of_a_touch(nbytes, tmp_path):
    (path,) = write_old(pt(values_of(nbytes)), tmp_path / "in")
    with ptfmt.open(path) as checkpoint:
        with open(path, "r+b", buffering=0) as file:
            file.seek(checkpoint["w"].file_offset + 3000)
            file.write(b"!")
        path.touch()
        assert_all_refuse(checkpoint["w"], tmp_path)


@pytest.mark.parametrize("verify", [True, False])
def test_a_pt_may_be_written_over_with_the_same_bytes(verify, tmp_path):
    """Ranks that each call `finalize` do that."""
    values, place = values_of(256 * KiB), tmp_path / "in"
    write_old(pt(values), place)
    with ptfmt.open(place, verify=verify) as checkpoint:
        write(pt(values), place)
        assert_all_give(values, checkpoint["w"], tmp_path)


@pytest.mark.parametrize("way", READS)
def test_a_rewrite_in_the_middle_of_a_read_is_noticed(way, tmp_path):
    values, place = values_of(256 * KiB), tmp_path / "in"
    write_old(STORES["safetensors"](values), place)
    pending = [STORES["safetensors"](-values)]

    def rewrite_first(name, real, *args):
        if pending:
            write(pending.pop(), place)
        return real(*args)

    with (
        ptfmt.open(place) as checkpoint,
        intercepted(rewrite_first, ["preadv"]),
        pytest.raises(ptfmt.CorruptError, match="was changed after"),
    ):
        READS[way][0](checkpoint["w"], tmp_path)


def replace(path):
    new = path.with_name("new")
    new.write_bytes(b"something else")
    new.replace(path)


@pytest.mark.parametrize("nbytes", [SIZES[0], pytest.param(SIZES[1], marks=pytest.mark.slow)])
@pytest.mark.parametrize("store", STORES)
def test_after_a_touch_only_a_crc_vouches_for_the_bytes(store, nbytes, tmp_path):
    values, place = values_of(nbytes), tmp_path / "in"
    paths = write_old(STORES[store](values), place)
    with ptfmt.open(place) as checkpoint:
        tensor = checkpoint["w"]
        tensor.numpy()  # A file of a folder is opened only when it is needed.
        for path in paths:
            path.chmod(0o600)
        assert_all_give(values, tensor, tmp_path)
        for path in paths:
            path.touch()
        if store in CHECKED:
            assert_all_give(values, tensor, tmp_path)
        else:
            assert_all_refuse(tensor, tmp_path)


@posix
@pytest.mark.parametrize("store", STORES)
def test_replacing_the_path_disturbs_no_reader(store, tmp_path):
    values, place = values_of(4 * KiB), tmp_path / "in"
    paths = write_old(STORES[store](values), place)
    with ptfmt.open(place) as checkpoint:
        for path in paths:
            replace(path)
        assert_all_give(values, checkpoint["w"], tmp_path)


def pt_shards(values):
    index = json.dumps({"weight_map": {"w": "one.bin"}}).encode()
    return {"model.bin.index.json": index, "one.bin": pt(values)}


@pytest.mark.parametrize("pack", [dict, tarred])
@pytest.mark.parametrize("store", [pt_shards, STORES["distributed rows"]], ids=["shard", "chunk"])
def test_a_part_that_is_rewritten_before_its_first_read_does_not_vouch_for_itself(
    store, pack, tmp_path
):
    values, place = values_of(4 * KiB), tmp_path / "in"
    write_old(pack(store(values)), place)
    with ptfmt.open(place) as checkpoint:
        write(pack(store(-values)), place)
        with pytest.raises(ptfmt.CorruptError, match="was changed after"):
            checkpoint["w"].numpy()


@pytest.mark.parametrize("store", ["shards", "distributed rows", "unzipped"])
def test_a_file_that_gets_no_descriptor_follows_the_same_rule(store, tmp_path, monkeypatch):
    monkeypatch.setattr("ptfmt._io.folders._descriptor_allowance", lambda: 0)
    values, place = values_of(256 * KiB), tmp_path / "in"
    paths = write_old(STORES[store](values), place)
    with ptfmt.open(place, shared=True, mmap=True, progress=lambda *_: None) as checkpoint:
        tensor = checkpoint["w"]
        assert_all_give(values, tensor, tmp_path)
        assert_all_give(values, pickle.loads(pickle.dumps(tensor)), tmp_path)
        for path in paths:
            path.touch()
        if store in CHECKED:
            assert_all_give(values, tensor, tmp_path)
        write_old(STORES[store](-values), place)
        for path in paths:
            os.utime(path, ns=(LONG_AGO, 2 * LONG_AGO))
        assert_all_refuse(tensor, tmp_path)


def test_a_copy_with_its_own_old_times_is_noticed(tmp_path):
    """`cp -p` sets the time back, but not to what it was."""
    values, place = values_of(256 * KiB), tmp_path / "in"
    write_old(STORES["safetensors"](values), place)
    with ptfmt.open(place) as checkpoint:
        write(STORES["safetensors"](-values), place)
        os.utime(place, ns=(LONG_AGO, LONG_AGO - 10**9))
        assert_all_refuse(checkpoint["w"], tmp_path)
        os.utime(place, ns=(LONG_AGO, LONG_AGO))
        assert_all_refuse(checkpoint["w"], tmp_path)


def test_a_pickled_tensor_is_watched_too(tmp_path):
    values, place = values_of(256 * KiB), tmp_path / "in"
    write_old(pt(values), place)
    with ptfmt.open(place, shared=True) as checkpoint:
        checkpoint["w"].numpy()
        message = pickle.dumps(checkpoint["w"])
    place.touch()
    tensor = pickle.loads(message)
    assert_all_give(values, tensor, tmp_path)
    write_old(pt(-values), place)
    os.utime(place, ns=(LONG_AGO, 2 * LONG_AGO))
    assert_all_refuse(tensor, tmp_path)
    assert_all_refuse(pickle.loads(message), tmp_path)


def test_the_file_beneath_a_file_object_is_watched(tmp_path):
    values, place = values_of(256 * KiB), tmp_path / "in"
    write_old(pt(values), place)
    with open(place, "rb") as file, ptfmt.open(file) as checkpoint:
        place.touch()
        assert_all_give(values, checkpoint["w"], tmp_path)
        write(pt(-values), place)
        os.utime(place, ns=(LONG_AGO, 2 * LONG_AGO))
        assert_all_refuse(checkpoint["w"], tmp_path)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_so_is_the_archive_beneath_a_member(kind, tmp_path):
    values, place = values_of(256 * KiB), tmp_path / "in"
    pack = tarred if kind == "tar" else zipped
    write_old(pack({"m": STORES["safetensors"](values)}), place)
    with tarfile.open(place) if kind == "tar" else zipfile.ZipFile(place) as archive:
        member = archive.extractfile("m") if kind == "tar" else archive.open("m")
        with member, ptfmt.open(member) as checkpoint:
            assert np.array_equal(checkpoint["w"][:9], values[:9])
            write(pack({"m": STORES["safetensors"](-values)}), place)
            with pytest.raises(ptfmt.CorruptError, match="was changed after"):
                checkpoint["w"][500:509]


def test_a_skeleton_may_be_filled_and_sealed_under_its_reader(tmp_path):
    values, path = values_of(4 * KiB), tmp_path / "model.pt"
    ptfmt.create({"w": ptfmt.empty(values.shape, "float32"), "b": np.arange(5)}, path)
    with ptfmt.open(path) as reader:
        with ptfmt.open(path, "r+") as writer:
            writer["w"] = values
        assert_all_give(values, reader["w"], tmp_path)
        ptfmt.finalize(path)
        assert_all_give(values, reader["w"], tmp_path)


def test_a_column_is_not_checked_row_by_row(tmp_path):
    values = np.arange(200 * 4 * 1024, dtype=np.float32).reshape(200, 4, 1024)
    ptfmt.save({"w": values}, tmp_path / "in")
    calls = []
    with (
        ptfmt.open(tmp_path / "in") as checkpoint,
        intercepted(lambda name, real, *args: calls.append(name) or real(*args), ["fstat"]),
    ):
        assert np.array_equal(checkpoint["w"][:, :, 7], values[:, :, 7])
    assert len(calls) == 1


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("store", ["pt", "legacy"])
def test_a_save_that_is_appended_is_a_change(store, nbytes, tmp_path):
    values, place = values_of(nbytes), tmp_path / "in"
    write_old(STORES[store](values), place)
    with ptfmt.open(place) as checkpoint:
        with place.open("ab") as log:
            log.write(STORES[store](-values))
        if store in CHECKED:
            assert_all_give(values, checkpoint["w"], tmp_path)
        else:
            assert_all_refuse(checkpoint["w"], tmp_path)


@pytest.mark.parametrize("nbytes", SIZES)
def test_a_skeleton_with_no_journal_may_be_filled_from_outside(nbytes, tmp_path):
    values, place = values_of(nbytes), tmp_path / "in"
    ptfmt.save({"w": values}, place, skip_data=True)
    os.utime(place, ns=(LONG_AGO, LONG_AGO))
    with place.open("r+b", buffering=0) as file, ptfmt.open(place, assume_complete=True) as ck:
        file.seek(ck["w"].file_offset)
        file.write(values.tobytes())
        assert_all_give(values, ck["w"], tmp_path)


@pytest.mark.parametrize("store", ["pt", "safetensors", "legacy"])
def test_a_buffer_that_is_used_again_leaves_its_reader_the_old_values(store, tmp_path):
    values = values_of(4 * KiB)
    buffer = io.BytesIO(STORES[store](values))
    with ptfmt.open(buffer) as checkpoint:
        buffer.seek(0)
        buffer.write(STORES[store](-values))
        assert_all_give(values, checkpoint["w"], tmp_path)
