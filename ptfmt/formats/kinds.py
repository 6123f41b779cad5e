"""What a file is, by its first bytes, and what a bundle is, by the names in it."""

from __future__ import annotations

import re

from ..archive.planner import PICKLE
from ..archive.records import LOCAL_SIGNATURE
from ..containers.bundle import Bundle

HEAD = 1024  # enough for a tar header, and for the title of most error pages

_COMPRESSED = {b"\x1f\x8b\x08": "gzip", b"BZh": "bzip2", b"\xfd7zXZ\0": "xz"}
COMPRESSED = tuple(_COMPRESSED.values())
DISTRIBUTED_INDEXES = (".metadata", "__0.metadata")


def kind_of_head(head: bytes) -> str | None:
    """One of zip, safetensors, legacy, tar, json, pickle and `COMPRESSED`, or else None."""
    if head.startswith(LOCAL_SIGNATURE) and head[8:9] != b"{":
        return "zip"

    from .damage.diagnosis import as_text
    from .legacy import is_legacy, is_tar
    from .plain_pickle import is_plain_pickle

    # This comes early because it opens with a length, which can look like any other signature.
    if re.match(rb'....\0{4}\s*\{\s*["}]', head, re.DOTALL):
        return "safetensors"
    if is_legacy(head):
        return "legacy"
    for signature, kind in _COMPRESSED.items():
        if head.startswith(signature):
            return kind
    if is_tar(head):
        return "tar"
    if as_text(head).startswith("{"):
        return "json"
    return "pickle" if is_plain_pickle(head) else None


def kind_of_bundle(bundle: Bundle) -> str | None:
    """The format, if the bundle as a whole is one checkpoint."""
    # Anything may be called data.pkl or model.json, so those need one of torch's records too.
    from_torch = any(name in bundle for name in ("version", ".data/version", "byteorder", "data/0"))
    if from_torch and PICKLE in bundle:
        return "torchscript" if "constants.pkl" in bundle else "zip"
    if "archive_format" in bundle or "serialized_exported_program.json" in bundle:
        return "pt2"
    if from_torch and "model.json" in bundle:
        return "torchscript"
    if any(name in bundle for name in DISTRIBUTED_INDEXES):
        return "distributed"
    if ".data/extern_modules" in bundle:
        return "package"
    return None
