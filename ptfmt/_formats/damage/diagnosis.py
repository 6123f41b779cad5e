"""Saying what a file is when it is not a checkpoint, and what to do about it."""

from __future__ import annotations

import re
import zlib
from typing import Any

from ..._containers.downloads import as_text, not_a_checkpoint, pointer_error
from ..._errors import FETCH_AGAIN, NotACheckpointError
from ..._text import quote

_UNPACK = "unpack it, and open what is inside"

# What a file that begins in each way is, and what to do about it.
_SIGNATURES: dict[bytes, tuple[str, str | None]] = {
    rb"GGUF": ("a GGUF model, for llama.cpp", "read it with the gguf package"),
    rb"lmgg|fmgg|tjgg": ("a GGML model, for llama.cpp or whisper.cpp", "read it with their tools"),
    rb"\x89HDF\r\n\x1a\n": ("an HDF5 file, such as Keras writes", "read it with h5py"),
    # The IR version, and then a producer, domain, model version, comment or graph.
    rb"\x08[\x01-\x14][\x12\x1a\x22\x28\x32\x3a]": (
        "an ONNX model",
        "read it with the onnx package",
    ),
    rb"\x93NUMPY": ("a single numpy array", "read it with numpy.load"),
    rb"....TFL3": ("a TensorFlow Lite model", "read it with ai-edge-litert"),
    rb"....ET\d\d": ("an ExecuTorch program", "open the .pt2 file that it was made from"),
    rb"....PTMF": (
        "a mobile module in flatbuffer form",
        "open the TorchScript file that it came from",
    ),
    rb"\x04\0\0\0\x01\0\0\0\x03\0\0\0V 1|\x03\0\0\0\x01\0\0\0": (
        "a Lua Torch (.t7) file",
        "read it with the torchfile package",
    ),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", "decompress it with `zstd -d`"),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", "decompress it with `lz4 -d`"),
    rb"\x5d\0\0..\xff{8}": ("compressed with LZMA alone", "decompress it with `xz -d`"),
    rb"HTTP/\d": ("a server's reply with its headers", "download it again without them (curl -i)"),
    rb".{1,512}PK\x03\x04\0\0\x08\x08.{22}[^/]+/data\.pkl": (
        "stray bytes and then one",
        "remove all that precedes 'PK'",
    ),
    rb"7z\xbc\xaf\x27\x1c": ("a 7-Zip archive", _UNPACK),
    rb"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    rb"PK\x05\x06": ("a zip archive with nothing in it", None),
    rb"\0\x05\x16\x07": (
        "a note that macOS keeps on a file",
        "open the one without '._' in its name",
    ),
    rb"\0{16}": (
        "a file that begins with zeros, as a download that was never filled in",
        FETCH_AGAIN,
    ),
    rb"\xef\xbf\xbd[\x02-\x05]": ("a pickle that was ruined by being saved as text", FETCH_AGAIN),
    rb"/annex/objects/|(\.\./)*\.git/annex/": ("a git-annex pointer", "run `git annex get` on it"),
    rb"outs:\r?\n- md5": ("a DVC pointer", "run `dvc pull` on it"),
}
_DOWNLOAD = "check the address, and whether it needs a login"


def diagnose(head: bytes) -> NotACheckpointError:
    """The error for a file that begins with `head`, and is in no format that can be read."""
    if not head:
        return NotACheckpointError(
            "the file is empty: the download or save that made it failed", advice=FETCH_AGAIN
        )
    if _is_compressed_by_joblib(head):
        return joblib_error()
    for signature, (what, advice) in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return not_a_checkpoint(what, advice)
    text = as_text(head)
    error = pointer_error(text) or _page_error(text) or _prose_error(text)
    if error is not None:
        return error
    return NotACheckpointError(
        "this is not a checkpoint in any format that ptfmt reads",
        advice=f"it begins {quote(head[:16])}. If it should be one, {FETCH_AGAIN}",
    )


def joblib_error() -> NotACheckpointError:
    return not_a_checkpoint(
        "a file that joblib.dump wrote",
        "if you trust it, read it with joblib.load, and save its weights with torch.save",
    )


def _is_compressed_by_joblib(head: bytes) -> bool:
    """Today's joblib writes a pickle in a bare zlib stream. It used to have a header."""
    if head.startswith(b"ZF0x"):
        return True
    try:
        return zlib.decompressobj().decompress(head, 1) == b"\x80"
    except zlib.error:
        return False


def _page_error(text: str) -> NotACheckpointError | None:
    if re.match(r"<(!doctype html|html|head|body|title|script|meta|h1|!--)", text, re.IGNORECASE):
        title = re.search(r"<(?:title|h1)[^<>]*>([^<]+)", text, re.IGNORECASE)
        titled = f" titled {quote(' '.join(title[1].split()))}" if title else ""
        return not_a_checkpoint(
            f"an HTML page{titled}, saved in place of the download",
            f"{_DOWNLOAD}. A link must be to the raw file: on Hugging Face, /resolve/ and not "
            "/blob/",
        )
    if re.match(r"<(\?xml|Error>)", text):
        said = re.findall(r"<(?:Code|Message)>([^<]+)", text)
        if said:
            message = quote(": ".join(said[:2]))
            return not_a_checkpoint(f"a server's XML error, {message}", _DOWNLOAD)
        return not_a_checkpoint("an XML document", _DOWNLOAD)
    return None


def _prose_error(text: str) -> NotACheckpointError | None:
    whole = text[:-1]  # The last character may be cut in two.
    if not text or "\ufffd" in whole or not "".join(whole.split()).isprintable():
        return None
    first_line = quote(text.splitlines()[0][:120])
    return not_a_checkpoint(f"text, which begins {first_line}", f"if downloaded, {_DOWNLOAD}")


def other_json(value: Any) -> NotACheckpointError:
    """For JSON that is not an index of shards. `value` is None if it could not be parsed."""
    for _ in range(2):  # {"error": {"message": ...}} is as common as {"error": ...}
        if type(value) is dict:
            keys = ("error", "message", "Message", "detail")
            value = next((value[key] for key in keys if key in value), None)
    if type(value) is str:
        return not_a_checkpoint(f"a server's JSON error, {quote(value)}", _DOWNLOAD)
    return not_a_checkpoint(
        "JSON with no weight_map", "open the weights, or the *.index.json that lists them"
    )
