"""An archive has one reading, inflates no further than it says, and never chooses a path."""

import os
import struct
import zipfile

import pytest

import ptfmt
from tests.support.archives import tarred, unzipped, zipped
from tests.support.marks import symlinks
from tests.support.opcodes import SIX_FLOATS, checkpoint, dense, records_of, storage, whole
from tests.support.samples import DISTRIBUTED, MODEL, SAMPLES, TAR, fixture, index_of

RECORDS = records_of(whole(dense()))
PLAIN = zipped(RECORDS)
OTHER = ("archive/data/0", bytes(24))


def patched(file, at, form, change):
    (old,) = struct.unpack_from(form, file, at)
    return file[:at] + struct.pack(form, change(old)) + file[at + struct.calcsize(form) :]


def central(file, name):
    return file.rindex(name.encode()) - 46


def local(file, name):
    return file.index(name.encode()) - 30


AMBIGUOUS = {
    "repeated name": zipped([*RECORDS.items(), OTHER]),
    "repeated but for case": zipped([*RECORDS.items(), ("archive/DATA/0", bytes(24))]),
    "repeated but for a backslash": zipped([*RECORDS.items(), ("archive/data\\0", bytes(24))]),
    "overlap": patched(PLAIN, central(PLAIN, "archive/version") + 42, "<I", lambda at: at - 9),
    "bytes in front": b"PK\3\4" + bytes(60) + PLAIN,
    "two archives": PLAIN + checkpoint(dense(), bytes(24)),
    "hidden entry": PLAIN[:-14] + struct.pack("<HH", 2, 2) + PLAIN[-10:],
    "end records that disagree": MODEL[:-6] + struct.pack("<IH", 0, 0),
    "encrypted": patched(PLAIN, central(PLAIN, "archive/data/0") + 8, "<H", lambda f: f | 1),
    "two checkpoints": zipped({**RECORDS, "other/data.pkl": whole(b"N"), "other/version": b"3"}),
    "repeated tar member": TAR[:1024] + TAR,
    "repeated safetensors name": fixture("model.safetensors").replace(b'"b"', b'"w"'),
    "repeated array": zipped([*unzipped(SAMPLES["npz"]).items()] * 2),
}


@pytest.mark.parametrize("fault", AMBIGUOUS)
def test_an_archive_with_two_readings_is_refused(fault):
    with pytest.raises(ptfmt.Error):
        ptfmt.load(AMBIGUOUS[fault])


def test_trailing_bytes_leave_one_reading():
    assert ptfmt.load(PLAIN + b"padding" * 99).tobytes() == SIX_FLOATS


@pytest.mark.parametrize("record", ["data.pkl", "data/0"])
@pytest.mark.parametrize(
    ("field", "at"),
    [
        ("signature", 3),
        ("method", 8),
        ("packed", 18),
        ("size", 22),
        ("name length", 26),
        ("extra length", 28),
        ("name", 31),
    ],
)
def test_local_headers_must_agree_with_the_directory(record, field, at):
    """Checksums are off, so that they are not what notices."""
    for file, name in ((PLAIN, f"archive/{record}"), (MODEL, f"model/{record}")):
        with pytest.raises(ptfmt.Error):
            ptfmt.load(patched(file, local(file, name) + at, "<B", lambda n: n ^ 8), verify=False)


@pytest.mark.parametrize("at", [0, 8, 12])
def test_so_must_a_data_descriptor(at):
    descriptor = MODEL.index(b"PK\7\x08", local(MODEL, "model/data/0"))
    with pytest.raises(ptfmt.CorruptError, match="disagree"):
        ptfmt.load(patched(MODEL, descriptor + at, "<B", lambda n: n ^ 8), verify=False)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("real", [20, 28, 1 << 20])
def test_a_record_must_inflate_to_the_size_that_it_states(method, real):
    file = zipped(records_of(whole(dense()), bytes(real)), method)
    for at in (local(file, "archive/data/0") + 22, central(file, "archive/data/0") + 24):
        file = patched(file, at, "<I", lambda _: 24)
    with pytest.raises(ptfmt.CorruptError):
        ptfmt.load(file, verify=False)


def test_an_overstated_size_allocates_nothing():
    count = (1 << 30) - 1
    file = zipped(records_of(whole(storage(count))), zipfile.ZIP_DEFLATED)
    for at in (local(file, "archive/data/0") + 22, central(file, "archive/data/0") + 24):
        file = patched(file, at, "<I", lambda _: 4 * count)
    with pytest.raises(ptfmt.Error):
        ptfmt.load(file)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "inside").mkdir()
    return tmp_path / "inside"


def escapes(folder, data):
    """Names that must be refused, though each leads to `data` here or on another system."""
    (folder.parent / "outside").write_bytes(data)
    (folder / "sub").mkdir()
    names = ["..\\outside", "C:outside", "C:\\outside"]
    for name in names if os.name == "posix" else ():
        (folder / name).write_bytes(data)
    if hasattr(os, "mkfifo"):
        os.mkfifo(folder / "pipe")  # opening it would hang
    outside = folder.parent / "outside"
    return [
        *names,
        "../outside",
        "sub/../../outside",
        str(outside),
        outside.as_uri(),
        "pipe",
        "sub",
        "a\0",
        "",
        "..",
    ]


@symlinks
def test_a_shard_is_a_regular_file_beside_its_index(folder):
    index = folder / "model.index.json"
    for name in escapes(folder, MODEL):
        index.write_bytes(index_of(w=name, b=name))
        with pytest.raises(ptfmt.CorruptError):
            ptfmt.load(index)
    (folder / "link").symlink_to("../outside")  # as in a model cache
    index.write_bytes(index_of(w="link", b="link"))
    assert list(ptfmt.load(index)) == ["w", "b"]


def test_so_is_a_distributed_checkpoints_data(folder):
    unframed = DISTRIBUTED[".metadata"][:2] + DISTRIBUTED[".metadata"][11:]

    def point_to(name):
        old = b"\x8c\x0c__0_0.distcp"
        new = b"X" + struct.pack("<I", len(name)) + name.encode()
        (folder / ".metadata").write_bytes(unframed.replace(old, new))

    for name in escapes(folder, DISTRIBUTED["__0_0.distcp"]):
        point_to(name)
        with pytest.raises(ptfmt.CorruptError, match="missing"):
            ptfmt.load(folder)
    (folder / "beside").write_bytes(DISTRIBUTED["__0_0.distcp"])
    point_to("beside")
    assert ptfmt.load(folder)["b"].tolist() == [7, 8, 9]


def test_so_is_a_storage_of_an_unzipped_checkpoint(folder):
    (folder / "data").mkdir()
    (folder / "version").write_bytes(b"3\n")
    for key in set(escapes(folder / "data", SIX_FLOATS)) - {"C:outside"}:  # no drive after data/
        (folder / "data.pkl").write_bytes(whole(storage(key=key)))
        with pytest.raises(ptfmt.CorruptError, match="there is no file"):
            ptfmt.load(folder)


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_reading_extracts_nothing(pack, folder, monkeypatch):
    monkeypatch.chdir(folder)
    members = {"model.pt": MODEL, "../escaped.txt": b"x", f"{folder}/absolute.txt"[-99:]: b"x"}
    assert list(ptfmt.load(pack(members))) == ["w", "b"]
    assert list(folder.parent.rglob("*")) == [folder]
