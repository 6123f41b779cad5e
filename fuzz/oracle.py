"""What must hold for any input: every use of it gives a result or a `ptfmt.Error`."""

import contextlib
import io
import traceback
import warnings
from pathlib import Path

import ptfmt

LIMITS = ptfmt.Limits(
    expansion_bytes=1 << 22, steps=200_000, unfolded_nodes=100_000, object_bytes=1 << 26
)
"""Low, so that an input which honestly asks for much is refused, not reported as slow."""

_READERS = ("numpy", "raw", "unpack", "to_dense", "int_repr", "dequantize", "unbind", "to_padded")

# Where an exception is turned into a ptfmt.Error on purpose, by the file that it arose in.
# From anywhere else, a handler would be hiding a fault.
_TRANSLATED = {
    "IndexError": {"machine.py", "instructions.py"},
    "error": {"instructions.py", "compression.py"},  # struct's and zlib's
    "TypeError": {"hashing.py", "npy.py"},
    "ValueError": {"instructions.py", "view.py", "npy.py", "decoder.py", "hashing.py"},
    "OverflowError": {"plain_values.py"},
    "RecursionError": {"decoder.py"},
    "OSError": {"compression.py"},  # bzip2's
}
_ALWAYS_TRANSLATED = (
    *("BadArguments", "Stop", "UnicodeDecodeError", "UnicodeEncodeError"),
    *("JSONDecodeError", "LZMAError"),
)


@contextlib.contextmanager
def may_refuse():
    """Let a `ptfmt.Error` end the block, if it is a real refusal with a message fit to show."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", ptfmt.UnsealedWarning)
        try:
            yield
        except ptfmt.Error as error:
            check_refusal(error)


def check_refusal(error):
    assert str(error).isprintable()
    behind = error
    while (behind := behind.__context__) is not None:
        kind = type(behind).__name__
        if not isinstance(behind, ptfmt.Error) and kind not in _ALWAYS_TRANSLATED:
            *_, (frame, _) = traceback.walk_tb(behind.__traceback__)
            if Path(frame.f_code.co_filename).name not in _TRANSLATED.get(kind, ()):
                raise AssertionError(f"a handler hid {behind!r}") from behind


def use(f, verify=True):
    """Do with a file all that a user might."""
    with may_refuse():
        with ptfmt.open(f, verify=verify, limits=LIMITS) as checkpoint:
            _use_open(checkpoint)
        with may_refuse():
            ptfmt.load(f, verify=verify, limits=LIMITS)
        for problem in ptfmt.verify(f, limits=LIMITS).problems:
            check_refusal(problem)


def _use_open(checkpoint):
    checkpoint.missing()
    for name in list(checkpoint)[:8]:
        with may_refuse():
            _use_tensor(checkpoint[name])
    with may_refuse():
        tree, copy = checkpoint.tree, io.BytesIO()
        if isinstance(tree, ptfmt.Opaque):
            assert repr(tree).isprintable()
            with may_refuse():
                tree.to_plain()
        allowed = checkpoint.foreign_globals
        if ptfmt.plan(tree, allow_globals=allowed).size < 1 << 22:
            ptfmt.save(tree, copy, allow_globals=allowed)
    if copy.getvalue().endswith(b"\0\0") and b"PK\5\6" in copy.getvalue()[-22:]:
        with contextlib.suppress(ptfmt.LimitError), warnings.catch_warnings():
            warnings.simplefilter("ignore", ptfmt.UnsealedWarning)
            try:
                ptfmt.open(copy.getvalue(), limits=LIMITS).close()
            except (ptfmt.CorruptError, ptfmt.UnsupportedError) as error:
                raise AssertionError("ptfmt wrote what it cannot read") from error


def _use_tensor(tensor):
    assert repr(tensor).isprintable()
    assert tensor.nbytes >= 0
    for reader in _READERS:
        if hasattr(type(tensor), reader):
            with may_refuse():
                getattr(tensor, reader)(*[0] * (reader == "to_padded"))
    if type(tensor) is ptfmt.Tensor and tensor.ndim and tensor.shape[-1]:
        tensor[..., -1]
