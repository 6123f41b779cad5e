"""The table of formats: how each is recognised, and what reads, writes and recovers it.

Code is named as "module:function" and imported when it is first needed, because the rare formats
take more than half as long to import as the rest of ptfmt. No module named here imports this one.
"""

from __future__ import annotations

import enum
import functools
import importlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._containers.bundle import Bundle, is_litter
from .._containers.downloads import as_text
from .._containers.zip import ZipBundle
from .._io.source import Source
from .._zip.records import LOCAL_SIGNATURE, PICKLE, SPLIT_MARKS

if TYPE_CHECKING:
    from .flat import FlatWriter
    from .reading import Contents

HEAD = 1024  # This is enough for a tar header, and for the title of most error pages.
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
DISTRIBUTED_INDEXES = (".metadata", "__0.metadata")

_LEGACY_MAGIC_AS_TEXT = rb"L%dL?\n\." % LEGACY_MAGIC
_LEGACY_MAGIC_AS_BINARY = rb"\x80[\x02-\x05](?:\x95.{8})?\x8a\n%b\." % re.escape(
    LEGACY_MAGIC.to_bytes(10, "little")
)
# Protocols 0 and 1 have no signature, so they are known by how a container or an object opens.
_PICKLE_OPENING = rb"\x80[\x02-\x05]|\(+[dl]p[01]\n|\(*[\]}]q[\0\1]|\(*c[A-Za-z_][\w.]*\n\w+\n[pq]"


class Form(enum.Enum):
    """What a format is made of, which decides what its functions are given.

    A reader gets the `Reading` as its last argument.
    """

    FILE = enum.auto()  # It is recognised by its first bytes, and read from a `Source`.
    INDEX = enum.auto()  # The same, but its reader also gets the folder that it is in.
    ARCHIVE = enum.auto()  # It is recognised by its first bytes, and holds other files.
    COMPRESSED = enum.auto()  # It is recognised by its first bytes, and holds one other file.
    BUNDLE = enum.auto()  # It is recognised in a `Bundle`, and read from that.


class Format(NamedTuple):
    name: str
    form: Form
    recognises: Callable[[Any], object]
    reader: str = ""  # Archives and compressed files have none: `detect` unwraps them.
    extensions: tuple[str, ...] = ()  # These ask `convert` for the format.
    writer: str = ""  # A `FlatWriter`. The zip format has none, since `save` writes it.
    recovery: str = ""  # It takes a damaged source and the reading, and gives contents or None.

    def read(self, *arguments: object) -> Contents:
        contents: Contents = imported(self.reader)(*arguments)
        return contents

    def flat_writer(self) -> type[FlatWriter]:
        writer: type[FlatWriter] = imported(self.writer)
        return writer


@functools.cache
def imported(name: str) -> Any:
    """What the table calls "module:function"."""
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(f".{module}", __package__), attribute)


def _begins(pattern: bytes) -> Callable[[bytes], object]:
    return functools.partial(re.match, pattern, flags=re.DOTALL)


def _is_zip(head: bytes) -> bool:
    """The length that opens a safetensors file can look like the signature of a zip."""
    start = 4 if head.startswith(SPLIT_MARKS) else 0
    return head.startswith(LOCAL_SIGNATURE, start) and head[8:9] != b"{"


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _is_json(head: bytes) -> bool:
    return as_text(head).startswith("{")


def _is_from_torch(bundle: Bundle) -> bool:
    """Anything may be called data.pkl or model.json, so those need one of torch's records too."""
    return any(map(bundle.__contains__, ("version", ".data/version", "byteorder", "data/0")))


def _is_torch_zip(bundle: Bundle) -> bool:
    return PICKLE in bundle and _is_from_torch(bundle) and "constants.pkl" not in bundle


def _is_torchscript(bundle: Bundle) -> bool:
    return PICKLE in bundle and _is_from_torch(bundle) and "constants.pkl" in bundle


def _is_old_torchscript(bundle: Bundle) -> bool:
    return "model.json" in bundle and _is_from_torch(bundle)


def _has_any(*names: str) -> Callable[[Bundle], bool]:
    return lambda bundle: any(name in bundle for name in names)


def _is_npz(bundle: Bundle) -> bool:
    """A whole zip of arrays. numpy allows other files among them, but none may be a checkpoint."""
    if bundle.root or not isinstance(bundle, ZipBundle):
        return False
    records = bundle.exact_names()
    others = [name for name in records if not name.endswith(".npy")]
    if len(others) == len(records):
        return False
    heads = (bundle.head_at(records[name], HEAD) for name in others if not is_litter(name))
    return all(format_of_head(head) in (None, INDEX) for head in heads)


def _is_torch_tar(bundle: Bundle) -> bool:
    return all(name in bundle for name in ("storages", "tensors", "pickle"))


ZIP_ARCHIVE = Format("zip archive", Form.ARCHIVE, _is_zip, recovery="damage.recovery:recover_zip")
TAR_ARCHIVE = Format("tar archive", Form.ARCHIVE, _is_tar)
PLAIN_PICKLE = Format(
    "pickle", Form.FILE, _begins(_PICKLE_OPENING), "plain_pickle:read_plain_pickle"
)
LEGACY_STREAM = Format(
    "legacy",
    Form.FILE,
    _begins(_LEGACY_MAGIC_AS_TEXT + b"|" + _LEGACY_MAGIC_AS_BINARY),
    "legacy:read_legacy",
    recovery="damage.recovery:recover_legacy",
)
INDEX = Format("sharded", Form.INDEX, _is_json, "shards:read_index")
APPENDABLE = (ZIP_ARCHIVE, LEGACY_STREAM, PLAIN_PICKLE)  # A loop may save many into one file.

# The first row that recognises an input wins.
FORMATS = (
    # This comes first because its names may differ only in case, which the others would refuse.
    Format(
        "npz", Form.BUNDLE, _is_npz, "npy:read_npz", extensions=(".npz",), writer="npy:NpzWriter"
    ),
    Format(
        "zip",
        Form.BUNDLE,
        _is_torch_zip,
        "torch_zip:read_torch_zip",
        extensions=(".pt", ".pth", ".bin", ".ckpt", ".pth.tar"),
    ),
    Format("torchscript", Form.BUNDLE, _is_torchscript, "torchscript:read_torchscript"),
    Format(
        "pt2",
        Form.BUNDLE,
        _has_any("archive_format", "serialized_exported_program.json"),
        "export:read_export",
    ),
    Format("torchscript", Form.BUNDLE, _is_old_torchscript, "torchscript:read_old_torchscript"),
    Format(
        "distributed", Form.BUNDLE, _has_any(*DISTRIBUTED_INDEXES), "distributed:read_distributed"
    ),
    Format("package", Form.BUNDLE, _has_any(".data/extern_modules"), "package:read_package"),
    Format("tar", Form.BUNDLE, _is_torch_tar, "legacy:read_tar"),
    ZIP_ARCHIVE,
    # This comes early because it opens with a length, which can look like any other signature.
    Format(
        "safetensors",
        Form.FILE,
        _begins(rb'....\0{4}\s*\{\s*["}]'),
        "safetensors:read_safetensors",
        extensions=(".safetensors",),
        writer="safetensors:SafetensorsWriter",
        recovery="damage.recovery:recover_safetensors",
    ),
    LEGACY_STREAM,
    Format("gzip", Form.COMPRESSED, _begins(rb"\x1f\x8b\x08")),
    Format("bzip2", Form.COMPRESSED, _begins(rb"BZh")),
    Format("xz", Form.COMPRESSED, _begins(rb"\xfd7zXZ\0")),
    TAR_ARCHIVE,
    INDEX,
    PLAIN_PICKLE,  # This has the weakest signature, so it comes after the others.
)

EXTENSIONS = {extension: row for row in FORMATS for extension in row.extensions}
_BUNDLES = [row for row in FORMATS if row.form is Form.BUNDLE]
_FILES = [row for row in FORMATS if row.form is not Form.BUNDLE]


def head_of(source: Source) -> bytes:
    return source.read(0, min(source.size, HEAD))


def format_of_head(head: bytes) -> Format | None:
    """The format of a file, by its first `HEAD` bytes."""
    return _first(_FILES, head)


def format_of_source(source: Source) -> Format | None:
    return _first(_FILES, head_of(source))


def format_of_bundle(bundle: Bundle) -> Format | None:
    """The format, if the bundle as a whole is one checkpoint."""
    return _first(_BUNDLES, bundle)


def _first(rows: list[Format], subject: bytes | Bundle) -> Format | None:
    for row in rows:
        if row.recognises(subject):
            return row
    return None


def format_of_name(path: str) -> tuple[Format, str] | None:
    """The format that a path's extension asks for, and the extension as it is written."""
    for extension, row in EXTENSIONS.items():
        if path.lower().endswith(extension):
            return row, path[-len(extension) :]
    return None
