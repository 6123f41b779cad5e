"""A bad download is called what it is."""

import gzip
import lzma
import re

import numpy as np
import pytest

import ptfmt
from tests.support.archives import put, tarred, unzip, zipped, zipped_by_hand
from tests.support.arrays import many_tensors, same_bits
from tests.support.damage import flipped
from tests.support.distributed import QUARTERS, WHOLE, files
from tests.support.model import ARRAYS, CLEAN, renamed, sharded, stored_entries
from tests.support.safetensors_files import as_safetensors
from tests.support.saving import saved

from .samples import FILES as SAMPLES

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 548105171\n" % (
    b"a" * 64
)
FILES = {
    "empty": (b"", "empty.*again"),
    "lfs": (POINTER, r"git-lfs pointer to .*548,105,171 bytes \(522.7 MiB\).*git lfs pull"),
    "lfs on windows": (b"\xef\xbb\xbf" + POINTER.replace(b"\n", b"\r\n"), "pointer to .*548,105"),
    "lfs gzipped": (gzip.compress(POINTER), "git-lfs pointer"),
    "html": (b"\n\n<!DOCTYPE html>\n<title>Sign\n in</title>", "HTML page titled 'Sign in'.*login"),
    "html with escapes": (b"<html><title>\x1b[2J</title>", r"HTML page titled '\\x1b\[2J'"),
    "json": (b'{"error": "Invalid username or password."}', "JSON error, 'Invalid username"),
    "json inside json": (b'{"error": {"code": 403, "message": "No"}}', "JSON error, 'No'"),
    "config": (b'{"hidden_size": 8}', "JSON with no weight_map"),
    "s3": (
        b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code><Message>Expired</Message>',
        "XML error, 'AccessDenied: Expired'",
    ),
    "text": (b"Entry not found", "text, which begins 'Entry not found'"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(99), "GGUF.*gguf package"),
    "onnx": (b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x99", "ONNX.*onnx package"),
    "hdf5": (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5.*h5py"),
    "npy": (b"\x93NUMPY\1\0v\0{'descr'", "numpy.load"),
    "zstd": (b"\x28\xb5\x2f\xfd\4X", "zstd -d"),
    "lzma": (lzma.compress(CLEAN, lzma.FORMAT_ALONE), "xz -d"),
    "with headers": (b"HTTP/2 200\r\n\r\n" + CLEAN, "reply with its headers"),
    "after a log line": (b"Saving...\n" + CLEAN, "stray bytes and then one"),
    "zeros": (bytes(5000), "begins with zeros"),
    "empty zip": (b"PK\5\6" + bytes(18), "nothing in it"),
    "noise": (b"\xfa\xce\0\1", r"any format.*begins b'\\xfa\\xce"),
}


@pytest.mark.parametrize("kind", FILES)
def test_what_the_file_is(kind, tmp_path):
    data, message = FILES[kind]
    path = put(tmp_path, data)
    for f in (path, tmp_path):
        with pytest.raises(ptfmt.NotACheckpointError, match=message) as caught:
            ptfmt.load(f)
        assert caught.value.file == str(path)
        assert str(caught.value).isprintable()


@pytest.mark.parametrize("share", [0.3, 0.75, 0.9999])
def test_how_much_of_a_truncated_archive_is_there(share):
    arrays = many_tensors(40)
    data = saved(arrays)
    cut = data[: int(share * len(data))]
    whole = sum(array.tobytes() in cut for array in arrays.values())
    with pytest.raises(ptfmt.CorruptError) as caught:
        ptfmt.open(cut)
    assert re.search(
        rf"cut short: it has {len(cut):,} bytes .* of about {len(data):,} bytes .*"
        rf"\({100 * len(cut) // len(data)}%\).* {whole} of its 40 storages are whole",
        str(caught.value),
    )


@pytest.mark.parametrize("size", [4, 30, 200])
def test_cut_inside_the_pickle(size):
    with pytest.raises(ptfmt.CorruptError, match=f"cut short after {size} bytes"):
        ptfmt.open(CLEAN[:size])


def test_a_download_that_made_room_first():
    with pytest.raises(ptfmt.CorruptError, match="ends in zeros"):
        ptfmt.open(CLEAN[:20000].ljust(len(CLEAN), b"\0"))


def test_a_transfer_in_text_mode():
    with pytest.raises(ptfmt.CorruptError, match="bytes were added or lost"):
        ptfmt.open(CLEAN.replace(b"\n", b"\r\n"))


@pytest.mark.parametrize(
    "where", [ARRAYS["codes"].tobytes(), b"model/data/4"], ids=["data", "header"]
)
def test_one_damaged_storage_leaves_the_rest_readable(where):
    with ptfmt.open(flipped(CLEAN, where)) as ck:
        with pytest.raises(ptfmt.CorruptError, match="tensor 'codes': record 'model/data/4'"):
            ck["codes"].numpy()
        assert all(same_bits(ck[name].numpy(), ARRAYS[name]) for name in list(ARRAYS)[:4])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model/data/0", "two records are named"),
        ("MODEL/Data/0", "two records are named"),
        ("model\\data\\0", "two records are named"),
        ("model/data/0\0x", "NUL"),
    ],
)
def test_a_second_record_that_another_reader_would_take(name, message):
    other = np.zeros(12000, np.float32).tobytes()
    with pytest.raises(ptfmt.CorruptError, match=message):
        ptfmt.open(zipped_by_hand([*stored_entries(), (name, 0, other, len(other), 0)]))


def test_two_archives_joined():
    with pytest.raises(ptfmt.CorruptError, match="two archives were joined"):
        ptfmt.open(CLEAN + CLEAN)


@pytest.mark.parametrize(
    ("members", "inside"),
    [
        ({"m.safetensors": as_safetensors(ARRAYS)}, ARRAYS["codes"].tobytes()),
        (sharded(".bin"), b"total_size"),
    ],
    ids=["no CRCs of its own", "an index"],
)
def test_a_stored_member_of_an_outer_zip_is_checked(members, inside):
    with pytest.raises(ptfmt.CorruptError, match="CRC"):
        ptfmt.load(flipped(zipped(members), inside))


def test_a_tar_cut_between_its_members():
    data = tarred({"a.pt": CLEAN, "b.pt": CLEAN})
    with pytest.raises(ptfmt.CorruptError, match="cut short"):
        ptfmt.load(data[: data.index(b"b.pt\0")])


@pytest.mark.parametrize("part", [".metadata", "__2_0.distcp", "data.pkl"])
def test_a_pointer_among_the_files_of_a_checkpoint(part, tmp_path):
    parts = files(WHOLE.shape, QUARTERS)
    if part == "data.pkl":
        parts = renamed(lambda name: name.removeprefix("model/"))
    with pytest.raises(ptfmt.NotACheckpointError, match="git lfs pull") as caught:
        ptfmt.load(unzip({**parts, part: POINTER}, tmp_path))
    assert caught.value.file == str(tmp_path / part)


def test_how_much_of_a_gzipped_file_is_there():
    with pytest.raises(ptfmt.CorruptError, match=r"2,000 bytes of gzip.*cut short"):
        ptfmt.load(gzip.compress(CLEAN)[:2000])


def test_a_failed_save():
    with pytest.raises(ptfmt.NotACheckpointError, match="save that made this file failed"):
        ptfmt.open(SAMPLES / "aborted_save.pt")


def test_an_unknown_record(cli):
    assert "future_record" in cli("info", SAMPLES / "unknown_record.pt").out
    assert cli("info", SAMPLES / "unknown_record.pt", "--json").json["unknown_records"] == [
        "future_record"
    ]
    for usual in ("npu.pt", "script_six.pt"):
        assert cli("info", SAMPLES / usual, "--json").json["unknown_records"] == []
