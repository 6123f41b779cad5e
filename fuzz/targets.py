"""One harness for each parser: a function of any bytes, and the seeds that it starts from.

A checksum or a length would stop most mutations at the door, so a harness takes its input in a
loose form and makes the frame around it right.
"""

import contextlib
import functools
import pickle
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ptfmt
from tests.support import samples
from tests.support.archives import tarred, untarred, unzipped, zipped
from tests.support.opcodes import records_of

from . import fast_path
from .oracle import LIMITS, may_refuse, use


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: Callable[[], Iterable[bytes]]


_RANKS = Path(__file__).parents[1] / "tests/formats/ranks/fixtures.tar.xz"
_MEMBER = b"\n<member>"


def _joined(members):
    return b"".join(_MEMBER + name.encode() + b"\n" + data for name, data in members.items())


def _members(data):
    parts = (part.partition(b"\n") for part in data.split(_MEMBER)[1:])
    return {name.decode("ascii", "ignore")[:200]: body for name, _, body in parts}


def _whole(data):
    use(data, verify=len(data) % 2 == 0)


def _in_a_zip(data):
    # Without CRCs, damage to a nested checkpoint gets as far as its pickle.
    use(zipped(_members(data)), verify=False)


def _tar(data):
    if data.startswith(_MEMBER):
        return use(
            tarred({n[:99]: d for n, d in _members(data).items()}, format=tarfile.USTAR_FORMAT)
        )
    blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b" " * 8
            block[148:156] = b"%06o\0 " % sum(block)
    use(b"".join(blocks))


def _tar_seeds():
    return [*samples.files_of("tar", "outer_tar"), _joined(untarred(samples.TAR))]


def _safetensors(data):
    header, _, body = data.partition(_MEMBER)
    use(len(header).to_bytes(8, "little") + header + body)


def _safetensors_seeds():
    for file in samples.files_of("safetensors"):
        end = 8 + int.from_bytes(file[:8], "little")
        yield file[8:end] + _MEMBER + file[end:]


def _pickle(data):
    use(zipped(records_of(*data.split(_MEMBER))), verify=False)


def _pickle_seeds():
    arrays = [np.array(["ab"]), np.zeros(1, "i2,(2,)f4"), np.datetime64(1, "s"), np.eye(2).T]
    for protocol in (0, 1, 2, 5):
        yield pickle.dumps([{1: 2.5, (3, b"x"): {frozenset("y")}}, range(3), 1 << 70], protocol)
        yield pickle.dumps(arrays, protocol)
    yield samples.fixture("plain.pkl")
    for file in samples.files_of("zip"):
        # zipfile cannot read skeletons, nor some of the invalid cases.
        with contextlib.suppress(zipfile.BadZipFile, zlib.error, RuntimeError, EOFError):
            members = unzipped(file).items()
            yield _MEMBER.join(data for name, data in members if re.search(r"pkl|data/\d", name))


def _unzipped_seeds(*formats):
    return lambda: (_joined(unzipped(file)) for file in samples.files_of(*formats))


@functools.cache
def _skeleton():
    """A skeleton that is partly filled, and its journal's header and log."""
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "model.pt")
    shapes = {"a": (4, 6), "b": (2, 3, 4), "c": ()}
    ptfmt.create({name: ptfmt.empty(shape, "int16") for name, shape in shapes.items()}, path)
    with ptfmt.open(path, "r+") as skeleton:
        for name, index in [("a", np.s_[:, :2]), ("b", np.s_[:, ::2, 1:]), ("c", ...)] * 2:
            skeleton[name][index] = 7
            skeleton.flush()
    (log,) = Path(folder.name).rglob("*.log")
    return folder, path, log.with_name("header.json"), log


def _journal(data):
    _, path, header, log = _skeleton()
    own_header = _journal_seeds()[0].partition(_MEMBER)[0]
    text, _, lines = data.partition(_MEMBER)
    # The header names this very file, so a stored input has an empty one in its place.
    signed = b"".join(b"%08x %b\n" % (zlib.crc32(line), line) for line in lines.split(b"\n"))
    for file, content in ((header, text or own_header), (log, signed + lines[:40])):
        file.unlink()  # emptying a file is slow on ext4
        file.write_bytes(content)
    with may_refuse(), ptfmt.open(path, limits=LIMITS) as skeleton:
        missing = skeleton.missing()
        for name, tensor in skeleton.items():
            assert tensor.is_filled() == (name not in missing)
            with may_refuse():
                tensor[..., 1::2] if tensor.ndim else tensor.item()


@functools.cache
def _journal_seeds():
    *_, header, log = _skeleton()
    lines = b"\n".join(line[9:] for line in log.read_bytes().splitlines())
    return [header.read_bytes() + _MEMBER + lines, _MEMBER + lines]


def _ranks_seeds():
    runs = {}
    for name, data in untarred(_RANKS.read_bytes()).items():
        if "/" in name:
            runs.setdefault(name.partition("/")[0], {})[name] = data
    return map(_joined, runs.values())


def _as_they_are(*formats):
    return lambda: samples.files_of(*formats)


TARGETS = {
    "pickle": Target(_pickle, _pickle_seeds),
    "fast_path": Target(fast_path.compare, fast_path.seeds),
    "zip": Target(_whole, _as_they_are("zip", "deflate", "zip_bzip2", "zip_lzma", "outer_zip")),
    "legacy": Target(_whole, _as_they_are("legacy", "pickle", "gzip", "bzip2", "xz")),
    "tar": Target(_tar, _tar_seeds),
    "torchscript": Target(_in_a_zip, _unzipped_seeds("torchscript")),
    "pt2": Target(_in_a_zip, _unzipped_seeds("pt2")),
    "distributed": Target(_in_a_zip, _unzipped_seeds("distributed")),
    "ranks": Target(_in_a_zip, _ranks_seeds),
    "safetensors": Target(_safetensors, _safetensors_seeds),
    "indexes": Target(_in_a_zip, _unzipped_seeds("sharded", "npz")),
    "journal": Target(_journal, _journal_seeds),
}
