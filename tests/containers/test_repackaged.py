"""Files that were zipped again, unzipped or wrapped give what the clean file gives."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import subprocess
import sys
import tarfile
import zipfile
import zlib

import numpy as np
import pytest

import ptfmt
from tests.support.archives import put, tarred, unzip, unzipped, zipped, zipped_by_hand
from tests.support.arrays import same_bits
from tests.support.cases import ROOT
from tests.support.model import ARRAYS, CLEAN, LEGACY, check, renamed, sharded, stored_entries
from tests.support.safetensors_files import as_safetensors
from tests.support.saving import saved

METHODS = {"deflate": zipfile.ZIP_DEFLATED, "bzip2": zipfile.ZIP_BZIP2, "lzma": zipfile.ZIP_LZMA}
NOTE = b"\0\5\x16\7\0\2\0\0Mac OS X        "


def finder_notes(members):
    return {"__MACOSX/{}/._{}".format(*os.path.split(name)): NOTE for name in members}


def streamed(members):
    """As an archiver writes to a pipe, with each record's sizes after its data."""

    class Pipe(io.BytesIO):
        def seek(self, *where):
            raise OSError

    with zipfile.ZipFile(pipe := Pipe(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=name.endswith("0")) as record:
                record.write(data)
    return pipe.getvalue()


VARIANTS = {
    "stored": lambda: zipped(unzipped(CLEAN)),
    **{name: lambda m=method: zipped(unzipped(CLEAN), m) for name, method in METHODS.items()},
    "streamed": lambda: streamed(unzipped(CLEAN)),
    "sorted by name": lambda: zipped(dict(sorted(unzipped(CLEAN).items())), zipfile.ZIP_DEFLATED),
    "folder entries": lambda: zipped({"model/": b"", "model/data/": b"", **unzipped(CLEAN)}),
    "finder last": lambda: zipped({**unzipped(CLEAN), **finder_notes(unzipped(CLEAN))}),
    "finder first": lambda: zipped(
        {**finder_notes(unzipped(CLEAN)), ".DS_Store": b"x", **unzipped(CLEAN)}
    ),
    "backslashes": lambda: zipped(renamed(lambda name: name.replace("/", "\\"))),
    "no top folder": lambda: zipped(renamed(lambda name: name.removeprefix("model/"))),
    "extra top folder": lambda: zipped(renamed("home/Me/run 1/".__add__)),
    "dot in front": lambda: zipped(renamed("./".__add__)),
    "everything at once": lambda: zipped(
        {"README": b"hello", **renamed(lambda name: ("Ünï/" + name).replace("/", "\\"))},
        zipfile.ZIP_LZMA,
    ),
    "no CRCs": lambda: zipped_by_hand([(*entry[:4], 0) for entry in stored_entries()]),
    "gzip": lambda: gzip.compress(CLEAN),
    "gzip in parts": lambda: gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]) + bytes(9),
    "gzip twice": lambda: gzip.compress(gzip.compress(CLEAN)),
    "bz2": lambda: bz2.compress(CLEAN),
    "xz": lambda: lzma.compress(CLEAN),
    "outer zip": lambda: zipped({"config.json": b"{}", "out/best.pt": CLEAN}),
    "outer deflated zip": lambda: zipped({"best.pt": CLEAN}, zipfile.ZIP_DEFLATED),
    "outer zip from finder": lambda: zipped({"a/m.pt": CLEAN, **finder_notes(["a/m.pt"])}),
    "outer zip, odd name": lambda: zipped({"code.zip": zipped({"a.py": b""}), "weights": CLEAN}),
    "outer zip with a data set": lambda: zipped({"data.pkl": pickle.dumps([1]), "m.pt": CLEAN}),
    "outer zip, file named as a folder": lambda: zipped({"a": b"x", "a/m.pt": CLEAN}),
    "outer zip twice": lambda: zipped({"inner.zip": zipped({"m.pt": CLEAN})}),
    "outer zip of safetensors": lambda: zipped({"m.safetensors": as_safetensors(ARRAYS)}),
    "outer zip of shards": lambda: zipped(sharded(".bin"), zipfile.ZIP_DEFLATED),
    "tar": lambda: tarred({"./config.json": b"{}", "./" + "long/" * 30 + "m.pt": CLEAN}),
    "tar.gz": lambda: gzip.compress(tarred({"x" * 120: CLEAN}, format=tarfile.GNU_FORMAT)),
    "tar of records": lambda: tarred(unzipped(CLEAN)),
    "tar.gz of shards": lambda: gzip.compress(tarred(sharded())),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_same_result(variant, tmp_path):
    data = VARIANTS[variant]()
    check(put(tmp_path, data))
    check(data)


def deflate64_zip():
    import inflate64

    entries = []
    for name, _, data, size, crc in stored_entries():
        deflater = inflate64.Deflater()
        entries.append((name, 9, deflater.deflate(data) + deflater.flush(), size, crc))
    return zipped_by_hand(entries)


@pytest.mark.needs("inflate64", "zipfile_deflate64")
@pytest.mark.parametrize("absent", ["inflate64", "zipfile_deflate64"])
def test_deflate64_with_either_package_leaves_zipfile_alone(absent, tmp_path):
    script = f"""
import sys, zipfile
before = dict(vars(zipfile)), zipfile.ZipExtFile.__init__
sys.modules[{absent!r}] = None
import ptfmt
ptfmt.save(ptfmt.open(sys.argv[1]).tree, sys.argv[1])
assert before == (vars(zipfile), zipfile.ZipExtFile.__init__)
"""
    path = put(tmp_path, deflate64_zip())
    subprocess.run([sys.executable, "-c", script, path], check=True, cwd=ROOT)
    assert path.read_bytes() == CLEAN


def test_deflate64_without_a_package_says_what_to_install(monkeypatch):
    monkeypatch.setattr("ptfmt._io.deflate64._extension", lambda: None)
    monkeypatch.setitem(sys.modules, "inflate64", None)
    # A stream that zlib would take: it must not be asked.
    entries = [(e[0], 9, zlib.compress(e[2])[2:-4], *e[3:]) for e in stored_entries()]
    with pytest.raises(ptfmt.UnsupportedError, match=r"Deflate64.*ptfmt\[deflate64\]"):
        ptfmt.load(zipped_by_hand(entries))


@pytest.mark.parametrize("path", ["model", "model/", "model/data.pkl", "."])
def test_unzipped(path, tmp_path, monkeypatch):
    unzip({**unzipped(CLEAN), **finder_notes(unzipped(CLEAN))}, tmp_path)
    monkeypatch.chdir(tmp_path)
    check(path)


def test_data_pkl_from_inside_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(unzip(unzipped(CLEAN), tmp_path) / "model")
    with ptfmt.open("data.pkl") as ck:
        monkeypatch.chdir(tmp_path)
        assert same_bits(ck["codes"].numpy(), ARRAYS["codes"])


def test_a_pickle_that_is_merely_called_data_pkl(tmp_path):
    with ptfmt.open(put(tmp_path, pickle.dumps({"a": 1}), "data.pkl")) as ck:
        assert (ck.format, ck.tree) == ("pickle", {"a": 1})


def test_unzipped_folder_with_more_files_than_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    arrays = {str(n): np.full(3, n) for n in range(400)}
    unzip(unzipped(saved(arrays)), tmp_path)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        check(tmp_path, arrays)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("key", ["../../secret", "/secret", "..\\..\\secret", "C:secret", "a\0b"])
def test_a_storage_key_cannot_leave_the_folder(key, tmp_path):
    members = unzipped(saved({"w": np.zeros(6, np.uint8)}, name="model"))
    spelled = b"X" + len(key).to_bytes(4, "little") + key.encode()
    members["model/data.pkl"] = members["model/data.pkl"].replace(b"X\1\0\0\0000", spelled)
    unzip({**members, "secret": b"secret"}, tmp_path)
    with pytest.raises(ptfmt.CorruptError, match="there is no file"):
        ptfmt.load(tmp_path / "model")


@pytest.mark.parametrize("wrap", [gzip.compress, lambda data: zipped({"old.pth": data})])
def test_wrapped_legacy_stream(wrap):
    expected = ptfmt.load(LEGACY)
    check(wrap(LEGACY.read_bytes()), expected)


@pytest.mark.parametrize("variant", ["stored", "outer zip", "tar", "deflate", "gzip"])
def test_file_offset_is_in_the_outermost_file_or_none(variant, tmp_path):
    data = VARIANTS[variant]()
    with ptfmt.open(put(tmp_path, data)) as ck:
        found = data.find(ARRAYS["embed.weight"].tobytes())
        compressed = variant in ("deflate", "gzip")
        assert ck["embed.weight"].file_offset == (None if compressed else found)


@pytest.mark.parametrize("variant", [*VARIANTS, "unzipped"])
def test_tensors_can_be_pickled(variant, tmp_path):
    if variant == "unzipped":
        path = unzip(unzipped(CLEAN), tmp_path)
    else:
        path = put(tmp_path, VARIANTS[variant]())
    with ptfmt.open(path, shared=True) as ck:
        sent = pickle.dumps(ck["embed.weight"])
    assert same_bits(pickle.loads(sent).numpy(), ARRAYS["embed.weight"])
    again = pickle.loads(pickle.dumps(pickle.loads(sent)))
    assert same_bits(again[5], ARRAYS["embed.weight"][5])


@pytest.mark.parametrize("write", [saved, as_safetensors])
def test_a_decompressed_tensor_takes_along_only_its_own_bytes(write, tmp_path):
    with ptfmt.open(put(tmp_path, gzip.compress(write(ARRAYS)))) as ck:
        sent = pickle.dumps(ck["codes"])
    assert len(sent) < 4096 and same_bits(pickle.loads(sent).numpy(), ARRAYS["codes"])


@pytest.mark.parametrize("variant", ["deflate", "finder last", "extra top folder", "gzip"])
def test_saving_gives_back_the_clean_file(variant):
    with ptfmt.open(VARIANTS[variant]()) as ck:
        assert saved(ck.tree, name="model") == CLEAN


@pytest.mark.parametrize("variant", ["deflate", "gzip", "outer deflated zip", "tar of records"])
def test_reading_after_close_raises(variant):
    with ptfmt.open(VARIANTS[variant]()) as ck:
        ck["codes"][0]
    with pytest.raises(ValueError, match="closed"):
        ck["codes"][1]
