"""One contract for every store: each way out gives the true bytes, or an error for damaged ones.

The sizes lie on both sides of each threshold at which the bytes take another path.
"""

import gzip
import io
import os
import pickle
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt._cli import main
from tests.support import distributed, pickles
from tests.support.archives import put, tarred, unzip, unzipped, zipped
from tests.support.arrays import same
from tests.support.http_server import Server
from tests.support.safetensors_files import as_safetensors, read_safetensors
from tests.support.saving import saved

KiB, MiB = 1 << 10, 1 << 20
COLUMNS = 32
ROW = 4 * COLUMNS
# A batch. The slow ones are a piece, a remote batch, a span, a block to reorder or a remote piece,
# and the most that a fill reads at once.
QUICK = [128 * KiB]
SLOW = [1 * MiB, 4 * MiB, 8 * MiB, 32 * MiB, 64 * MiB]
SIZES = [
    pytest.param(limit + extra, marks=[pytest.mark.slow] if limit in SLOW else [])
    for limit in QUICK + SLOW
    for extra in (0, ROW)
]


def values_of(nbytes):
    """Floats that are all different, and that float64 holds exactly."""
    bits = np.arange(nbytes // 4, dtype=np.uint32) + np.float32(1).view(np.uint32)
    return bits.view(np.float32).reshape(-1, COLUMNS)


def with_neighbours(values):
    """There are enough small tensors for them to be read as a batch."""
    return {"w": values, **{f"n{n}": np.full(3, -n, np.float32) for n in range(1, 9)}}


def deflated(members):
    """Level 0 leaves the bytes in sight, so that one can be damaged and still inflate."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def pt(values):
    return saved(with_neighbours(values), whole_storages=True)


def big_endian(values):
    members = unzipped(pt(values))
    for name, data in members.items():
        if "/data/" in name:
            members[name] = np.frombuffer(data, "u4").byteswap().tobytes()
    return members | {"archive/byteorder": b"big"}


def npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return {"w.npy": file.getvalue()}


def chunks(values, *cuts):
    return distributed.files(values.shape, distributed.grid(values, *cuts))


def legacy(values):
    storage = pickles.storage_id("0", values.size, None)
    return pickles.legacy({"w": pickles.dense(storage, values.shape, (COLUMNS, 1))}, {"0": values})


# Each gives the bytes of a file, or the files of a folder.
CHECKED = {
    "pt": pt,
    "deflated": lambda v: deflated(unzipped(pt(v))),
    "big-endian": lambda v: zipped(big_endian(v)),
    "big-endian deflated": lambda v: deflated(big_endian(v)),
    "npz": lambda v: zipped(npy(v)),
    "npz deflated": lambda v: deflated(npy(v)),
    "npz big-endian": lambda v: zipped(npy(v.astype(">f4"))),
    "distributed rows": lambda v: chunks(v, [1, len(v) // 3], []),
    "distributed columns": lambda v: chunks(v, [], [5, 16]),
    "in a tar": lambda v: tarred({"model.pt": pt(v)}),
}
UNCHECKED = {
    "safetensors": lambda v: as_safetensors(with_neighbours(v)),
    "legacy": legacy,
    "unzipped": lambda v: unzipped(pt(v)),
    "gzip": lambda v: gzip.compress(as_safetensors({"w": v}), 0),
}


def damaged(contents, values):
    """One bit of the last row is flipped, whichever file and byte order it is in."""
    if isinstance(contents, dict):
        return {name: damaged(data, values) for name, data in contents.items()}
    data = bytearray(contents)
    for order in "<>":
        at = data.rfind(values[-1, -4:].astype(order + "f4").tobytes())
        if at >= 0:
            data[at + 1] ^= 0x10
    return bytes(data)


def stored(contents, folder):
    return unzip(contents, folder / "in") if isinstance(contents, dict) else put(folder, contents)


# The ways out. Each gives the values that arrived.


def read_back(f):
    with zipfile.ZipFile(f) as archive:
        assert archive.testzip() is None
    return ptfmt.load(f)["w"]


def save_to_path(tensor, folder):
    ptfmt.save({"w": tensor}, folder / "out.pt")
    return read_back(folder / "out.pt")


def save_to_pipe(tensor, folder):
    reading, writing = os.pipe()
    received = []
    with open(reading, "rb") as outlet:
        reader = threading.Thread(target=lambda: received.append(outlet.read()))
        reader.start()
        try:
            with open(writing, "wb") as inlet:
                ptfmt.save({"w": tensor}, inlet)
        except ptfmt.Error:
            reader.join()
            assert b"PK\5\6" not in received[0][-100:]  # What went out is no whole archive.
            raise
        reader.join()
    return ptfmt.load(received[0])["w"]


def write_as_entry(tensor, folder):
    with ptfmt.Writer(folder / "out.pt") as writer:
        writer["w"] = tensor
    return read_back(folder / "out.pt")


def fill_skeleton(tensor, folder):
    path = folder / "skeleton.pt"
    ptfmt.create({"w": ptfmt.empty(tensor.shape, tensor.torch_dtype)}, path)
    with ptfmt.open(path, "r+") as skeleton:
        try:
            skeleton["w"] = tensor
        except ptfmt.Error:
            assert not skeleton["w"].is_filled(0)
            raise
    ptfmt.finalize(path)
    return read_back(path)


def save_a_pickled_copy(tensor, folder):
    return save_to_path(pickle.loads(pickle.dumps(tensor)), folder)


TENSOR_WAYS = [save_to_path, save_to_pipe, write_as_entry, fill_skeleton]


def converting(name, **options):
    def convert(source, folder):
        ptfmt.convert(source, folder / name, **options)
        if name.endswith(".pt"):
            return read_back(folder / name)
        if name.endswith(".npz"):
            with np.load(folder / name) as arrays:
                return arrays["w"]
        code, shape, data = read_safetensors(folder / name)[1]["w"]
        return np.frombuffer(data, {"F32": "<f4", "F64": "<f8"}[code]).reshape(shape)

    return convert


def repack(source, folder):
    status = main(["repack", str(source), str(folder / "out.pt"), "--force"])
    if status:
        assert status == 3
        raise ptfmt.CorruptError("the command failed, and wrote a message about the CRC")
    return read_back(folder / "out.pt")


def opened(way):
    def run(source, folder):
        with ptfmt.open(source, shared=True) as checkpoint:
            return way(checkpoint["w"], folder)

    return run


FILE_WAYS = {
    **{way.__name__: opened(way) for way in TENSOR_WAYS},
    "convert to pt": converting("out.pt"),
    "convert to safetensors": converting("out.safetensors"),
    "convert to npz": converting("out.npz"),
    "widen to pt": converting("out.pt", dtype="float64"),
    "widen to safetensors": converting("out.safetensors", dtype="float64"),
    "repack": repack,
}
READS = {
    "load": lambda source, folder: ptfmt.load(source)["w"],
    "numpy": opened(lambda tensor, folder: tensor.numpy()),
    "read_into": opened(lambda t, folder: t.read_into(np.empty(t.shape, t.dtype, order="F"))),
}


def assert_all_arrive(ways, source, folder, values):
    for name, way in ways.items():
        found = way(source, folder)
        assert found.dtype == (np.float64 if name.startswith("widen") else np.float32), name
        assert np.array_equal(found, values), name
        for path in folder.glob("out.*"):
            path.unlink()  # To replace it, the next way would wait for the disk.


def assert_all_refuse(ways, source, folder):
    for name, way in ways.items():
        with pytest.raises(ptfmt.CorruptError, match="CRC"):
            way(source, folder)
            pytest.fail(f"{name} let the damage through")
        assert not list(folder.glob("out.*")), name


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("store", CHECKED | UNCHECKED)
def test_sound_bytes_arrive(store, nbytes, tmp_path):
    values = values_of(nbytes)
    source = stored((CHECKED | UNCHECKED)[store](values), tmp_path)
    assert_all_arrive(FILE_WAYS | READS, source, tmp_path, values)
    report = ptfmt.verify(source)
    assert report.ok and "w" in (report.verified if store in CHECKED else report.unverified)


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("store", CHECKED)
def test_damage_gets_no_fresh_checksum(store, nbytes, tmp_path, capsys):
    values = values_of(nbytes)
    source = stored(damaged(CHECKED[store](values), values), tmp_path)
    ways = FILE_WAYS | READS | {"pickled": opened(save_a_pickled_copy)}
    assert_all_refuse(ways, source, tmp_path)
    assert "CRC" in capsys.readouterr().err
    assert [problem.tensor for problem in ptfmt.verify(source).problems] == ["w"]


@pytest.mark.parametrize("store", ["pt", "big-endian", "npz big-endian", "distributed rows"])
def test_damage_past_the_first_span(store, tmp_path):
    """The sweep above reaches this size only with --slow, and threads begin at it."""
    values = values_of(8 * MiB + ROW)
    source = stored(damaged(CHECKED[store](values), values), tmp_path)
    assert_all_refuse(FILE_WAYS | READS, source, tmp_path)


# Views that leave out the last row, where the damage is: (shape, stride, offset) for n rows.
VIEWS = {
    "leading rows": lambda n: ((n - 1, COLUMNS), (COLUMNS, 1), 0),
    "one row": lambda n: ((1, COLUMNS), (COLUMNS, 1), COLUMNS),
    "some columns": lambda n: ((n - 1, 7), (COLUMNS, 2), 3),
    "transposed": lambda n: ((COLUMNS, n - 1), (1, COLUMNS), 0),
    "expanded": lambda n: ((3, COLUMNS), (0, 1), 0),
}


def viewed(values, view):
    shape, stride, offset = VIEWS[view](len(values))
    strides = [4 * step for step in stride]
    return np.lib.stride_tricks.as_strided(values.reshape(-1)[offset:], shape, strides)


@pytest.mark.slow
@pytest.mark.parametrize("nbytes", [128 * KiB, 8 * MiB + 2 * ROW, *SIZES[-3::2]])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("store", ["pt", "deflated", "big-endian"])
def test_a_view_is_checked_by_its_whole_storage(store, view, nbytes, tmp_path):
    values = values_of(nbytes)
    storage = ptfmt.Storage.from_array(values)
    tensor = ptfmt.Tensor.from_storage(storage, "float32", *VIEWS[view](len(values)))
    contents = CHECKED[store](tensor)
    assert_all_arrive(FILE_WAYS, stored(contents, tmp_path), tmp_path, viewed(values, view))
    folder = tmp_path / "damaged"
    assert_all_refuse(FILE_WAYS, stored(damaged(contents, values), folder), folder)


@pytest.mark.parametrize("store", CHECKED | UNCHECKED)
def test_any_range_and_any_slice(store, tmp_path):
    values = values_of(2 * MiB + ROW)
    generator = np.random.default_rng(0)
    with ptfmt.open(stored((CHECKED | UNCHECKED)[store](values), tmp_path)) as checkpoint:
        plain = checkpoint["w"]
        cast = ptfmt.lazy.astype(plain, "float64")
        for tensor, expected in (plain, values), (cast, values.astype(np.float64)):
            octets = ptfmt.Tensor.from_storage(tensor.storage, "uint8", expected.nbytes)
            for _ in range(10):
                start, stop = sorted(generator.integers(0, expected.nbytes, 2))
                assert octets[start:stop].tobytes() == expected.tobytes()[start:stop]
                rows = slice(*sorted(generator.integers(0, len(values), 2)), 3)
                assert same(tensor[rows, ::-5], expected[rows, ::-5])


@pytest.mark.parametrize("nbytes", SIZES)
def test_arrays_and_filled_skeletons(nbytes, tmp_path):
    values = values_of(nbytes)
    path = tmp_path / "unsealed.pt"
    ptfmt.create({"w": ptfmt.empty(values.shape, "float32")}, path)
    with ptfmt.open(path, "r+") as skeleton:
        skeleton["w"][:-1] = values[:-1]
        for way in TENSOR_WAYS:
            with pytest.raises(ptfmt.NoDataError):
                way(skeleton["w"], tmp_path)
        skeleton["w"][-1] = values[-1]
        backwards = values[::-1].astype(">f4")[::-1]
        for tensor in skeleton["w"], ptfmt.tensor(values), ptfmt.tensor(backwards):
            for way in TENSOR_WAYS:
                assert np.array_equal(way(tensor, tmp_path), values), way.__name__


@pytest.mark.parametrize("nbytes", SIZES)
def test_salvaged_records(nbytes, tmp_path, cli):
    values = values_of(nbytes)
    whole = pt(values)
    cut = whole[: whole.rindex(b"PK\3\4")]
    cli("repack", put(tmp_path, cut), "sound.pt", "--salvage")
    assert np.array_equal(read_back("sound.pt"), values)
    cli("repack", put(tmp_path, damaged(cut, values)), "rest.pt", "--salvage", status=1)
    assert "w" not in ptfmt.load("rest.pt")


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("has_etag", [True, False])
@pytest.mark.parametrize("store", ["pt", "npz big-endian"])
def test_over_http(store, has_etag, nbytes, tmp_path):
    values = values_of(nbytes)
    contents = CHECKED[store](values)
    with Server() as server:
        server.validators = lambda data: {"ETag": '"1"'} if has_etag else {}
        try:
            url = server.url("damaged", damaged(contents, values))
            assert_all_refuse(FILE_WAYS | READS, url, tmp_path)
            assert_all_arrive(FILE_WAYS | READS, server.url("sound", contents), tmp_path, values)
        finally:
            server.shutdown()


class Counting(io.BytesIO):
    count = 0

    def readinto(self, buffer):
        self.count += len(buffer)
        return super().readinto(buffer)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["pt", "deflated", "big-endian", "npz big-endian"])
@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_checking_costs_no_second_read(store, name, tmp_path):
    file = Counting(CHECKED[store](values_of(20 * MiB)))
    ptfmt.convert(file, tmp_path / name, dtype="bfloat16")
    assert 20 * MiB < file.count < 21 * MiB


@pytest.mark.slow
@pytest.mark.parametrize("pack", [zipped, deflated])
@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize("rows", [range(2000, 1000, -50), range(0, 40, 2)])
def test_many_views_check_their_storages_once(pack, name, rows, tmp_path):
    """The views go round more storages than there are cursors for compressed ones."""
    bases = [values_of(256 * KiB) + n for n in range(40)]
    storages = [ptfmt.Storage.from_array(base) for base in bases]
    views = {
        f"{row:04}.{n}": ptfmt.Tensor.from_storage(storage, "float32", COLUMNS, 1, row * COLUMNS)
        for row in rows
        for n, storage in enumerate(storages)
    }
    file = Counting(pack(unzipped(saved(views, whole_storages=True))))
    ptfmt.convert(file, tmp_path / name)
    assert file.count < 5 * sum(base.nbytes for base in bases)
    found = ptfmt.load(tmp_path / name)
    assert all(same(found[key], bases[int(key[5:])][int(key[:4])]) for key in views)


def test_overflows_are_counted_under_each_view_of_one_storage(tmp_path):
    storage = ptfmt.Storage.from_array(np.array([1, 2, 1e9, 3, 1e9, 1e9], np.float32))
    views = {f"v{n}": ptfmt.Tensor.from_storage(storage, "float32", 2, 1, 2 * n) for n in range(3)}
    for name in "out.pt", "out.safetensors":
        with pytest.raises(ptfmt.UnsupportedError, match=": 1 in 'v1', 2 in 'v2'"):
            ptfmt.convert(saved(views), Path(tmp_path, name), dtype="float16")
