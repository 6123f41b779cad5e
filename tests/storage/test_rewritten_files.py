"""A local file that is rewritten in place while open gives an error, and never other bytes."""

import gzip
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
from tests.support.safetensors_files import as_safetensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LONG_AGO = 10**18


def shards(values):
    index = json.dumps({"weight_map": {"w": "one.safetensors"}}).encode()
    return {"model.safetensors.index.json": index, "one.safetensors": as_safetensors({"w": values})}


STORES = CHECKED | UNCHECKED | {"shards": shards}
del STORES["gzip"]  # It is copied as it is opened.
SIZES = [4 * KiB, 256 * KiB]  # These lie on both sides of a batch, and of a file noted whole.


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
        with pytest.raises(ptfmt.CorruptError, match="rewritten in place"):
            read(tensor, folder)
            pytest.fail(f"{name} did not notice")


@pytest.mark.slow
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("times", ["moved", "put back"])
def test_a_rewrite_of_the_same_size_is_noticed(store, nbytes, mmap, times, tmp_path):
    values, place = values_of(nbytes), tmp_path / "in"
    write_old(STORES[store](values), place)
    with ptfmt.open(place, mmap=mmap) as checkpoint:
        tensor = checkpoint["w"]
        assert_all_give(values, tensor, tmp_path)  # The storage is now known to be sound.
        (write if times == "moved" else write_old)(STORES[store](-values), place)
        assert_all_refuse(tensor, tmp_path)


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
        pytest.raises(ptfmt.CorruptError, match="rewritten in place"),
    ):
        READS[way][0](checkpoint["w"], tmp_path)


def replace(path):
    new = path.with_name("new")
    new.write_bytes(b"something else")
    new.replace(path)


HARMLESS = {
    "touch": lambda path: path.touch(),
    "set times": lambda path: os.utime(path, ns=(LONG_AGO, 2 * LONG_AGO)),
    "chmod": lambda path: path.chmod(0o600),
    "replace": replace,
}


@pytest.mark.slow
@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("store", STORES)
def test_what_leaves_the_bytes_alone_is_no_error(store, nbytes, tmp_path):
    values, place = values_of(nbytes), tmp_path / "in"
    paths = write_old(STORES[store](values), place)
    with ptfmt.open(place) as checkpoint:
        tensor = checkpoint["w"]
        if place.is_dir():
            tensor.numpy()  # A file of a folder is opened only when it is needed.
        for change in HARMLESS.values():
            for path in paths:
                change(path)
            assert_all_give(values, tensor, tmp_path)


def test_a_pickled_tensor_is_watched_too(tmp_path):
    values, place = values_of(256 * KiB), tmp_path / "in"
    write_old(pt(values), place)
    with ptfmt.open(place) as checkpoint:
        place.touch()
        tensor = pickle.loads(pickle.dumps(checkpoint["w"]))
    assert_all_give(values, tensor, tmp_path)
    HARMLESS["set times"](place)
    assert_all_give(values, tensor, tmp_path)
    write(pt(-values), place)
    assert_all_refuse(tensor, tmp_path)


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_the_file_beneath_a_file_object_is_watched(opener, tmp_path):
    values, place = values_of(4 * KiB), tmp_path / "in"
    pack = gzip.compress if opener is gzip.open else bytes
    write_old(pack(pt(values)), place)
    with opener(place, "rb") as file, ptfmt.open(file) as checkpoint:
        place.touch()
        assert_all_give(values, checkpoint["w"], tmp_path)
        write(pack(pt(-values)), place)
        assert_all_refuse(checkpoint["w"], tmp_path)


def test_a_skeleton_may_be_filled_and_sealed_under_its_reader_but_not_rewritten(tmp_path):
    values, path = values_of(4 * KiB), tmp_path / "model.pt"
    ptfmt.create({"w": ptfmt.empty(values.shape, "float32"), "b": np.arange(5)}, path)
    with ptfmt.open(path) as reader:
        with ptfmt.open(path, "r+") as writer:
            writer["w"] = values
        assert_all_give(values, reader["w"], tmp_path)
        ptfmt.finalize(path)
        assert_all_give(values, reader["w"], tmp_path)
        size, other = path.stat().st_size, io.BytesIO()
        ptfmt.save({"v": -values, "b": np.arange(5)}, other, name="model")
        assert path.write_bytes(other.getvalue()) == size
        with pytest.raises(ptfmt.CorruptError, match="rewritten in place"):
            reader["b"][1:3]
        with pytest.raises(ptfmt.CorruptError, match=r"rewritten in place|written anew"):
            reader["w"][1:3]


def test_a_column_is_not_checked_row_by_row(tmp_path):
    values = np.arange(200 * 4 * 1024, dtype=np.float32).reshape(200, 4, 1024)
    ptfmt.save({"w": values}, tmp_path / "in")
    calls = []
    with (
        ptfmt.open(tmp_path / "in") as checkpoint,
        intercepted(lambda name, real, *args: calls.append(name) or real(*args), ["fstat"]),
    ):
        assert np.array_equal(checkpoint["w"][:, :, 7], values[:, :, 7])
    assert len(calls) == 2


def without_crcs(data):
    """As torch writes a file when its CRCs are turned off."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        crcs = {entry.CRC for entry in archive.infolist()}
    for crc in crcs:
        data = data.replace(crc.to_bytes(4, "little"), bytes(4))
    return data


REPEATABLE = {"pt": pt, "legacy": STORES["legacy"], "no CRCs": lambda v: without_crcs(pt(v))}


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("store", REPEATABLE)
@pytest.mark.parametrize("earlier", [0, 1])
def test_more_saves_may_be_appended_under_a_reader(store, nbytes, earlier, tmp_path):
    values, place, make = values_of(nbytes), tmp_path / "in", REPEATABLE[store]
    before = make(2 * values) * earlier
    write_old(before + make(values), place)
    with place.open("rb") as file:
        file.seek(len(before))
        with ptfmt.open(file if earlier else place) as checkpoint:
            for _ in range(2):
                with place.open("ab") as log:
                    log.write(make(-values))
                assert_all_give(values, checkpoint["w"], tmp_path)
            write(before + make(-values) * 4, place)
            assert_all_refuse(checkpoint["w"], tmp_path)


def test_a_longer_file_is_not_believed_on_its_samples_alone(tmp_path):
    def model(padding):
        first, moved, last = (np.zeros(size, np.float32) for size in (1, padding, 1 << 16))
        return {"a" * 600: first, "b": moved, "w": np.arange(6, dtype=np.float32), "z": last}

    place = tmp_path / "in"
    write_old(as_safetensors(model(100)), place)
    with ptfmt.open(place) as checkpoint:
        write(as_safetensors(model(200)), place)
        with pytest.raises(ptfmt.CorruptError, match="rewritten in place"):
            checkpoint["w"][1:3]


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("has_crcs", [True, False])
@pytest.mark.parametrize("in_memory", [True, False])
def test_a_skeleton_with_no_journal_may_be_filled_from_outside(
    nbytes, has_crcs, in_memory, tmp_path
):
    values, place, blank = values_of(nbytes), tmp_path / "in", io.BytesIO()
    ptfmt.save({"w": values}, blank, skip_data=True)
    write_old(blank.getvalue() if has_crcs else without_crcs(blank.getvalue()), place)
    file = io.BytesIO(place.read_bytes()) if in_memory else place.open("r+b", buffering=0)
    with file, ptfmt.open(file if in_memory else place) as checkpoint:
        file.seek(checkpoint["w"].file_offset)
        file.write(values.tobytes())
        assert np.array_equal(checkpoint["w"][1:3], values[1:3])
        assert np.array_equal(checkpoint["w"].numpy(), values)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_the_archive_beneath_an_open_member_is_watched(kind, tmp_path):
    values, place = values_of(256 * KiB), tmp_path / "in"
    pack, opener = (tarred, tarfile.open) if kind == "tar" else (zipped, zipfile.ZipFile)
    write_old(pack({"m": pt(values)}), place)
    with opener(place) as archive:
        member = archive.extractfile("m") if kind == "tar" else archive.open("m")
        with member, ptfmt.open(member) as checkpoint:
            assert_all_give(values, checkpoint["w"], tmp_path)
            write(pack({"m": pt(-values)}), place)
            assert_all_refuse(checkpoint["w"], tmp_path)


@pytest.mark.parametrize("store", ["pt", "safetensors", "legacy"])
def test_a_buffer_that_is_used_again_leaves_its_reader_the_old_values(store, tmp_path):
    values = values_of(4 * KiB)
    buffer = io.BytesIO(STORES[store](values))
    with ptfmt.open(buffer) as checkpoint:
        buffer.seek(0)
        buffer.write(STORES[store](-values))
        assert_all_give(values, checkpoint["w"], tmp_path)
