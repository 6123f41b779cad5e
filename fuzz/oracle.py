"""What must hold for any input: every use of it gives a result or a `ptfmt.Error`."""

import contextlib
import tarfile
import traceback
import warnings
import zlib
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
    "IndexError": {"machine.py", "unpickler.py"},
    "error": {"machine.py", "unpickler.py", "compression.py"},  # struct's and zlib's
    "TypeError": {"hashing.py", "npy.py", "numpy_values.py"},
    "ValueError": {
        "unpickler.py",
        "view.py",
        "npy.py",
        "decoder.py",
        "hashing.py",
        "numpy_values.py",
        "tarfile.py",
    },
    "OverflowError": {"plain_values.py", "numpy_values.py"},
    "RecursionError": {"decoder.py"},
    "StopIteration": {"decoder.py"},  # inside json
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
        try:
            yield
        except ptfmt.Error as error:
            check_refusal(error)


def check_refusal(error):
    assert str(error).isprintable()
    behind = error
    while (behind := behind.__context__) is not None:
        kind = type(behind).__name__
        is_refusal = isinstance(behind, (ptfmt.Error, tarfile.TarError))
        if not is_refusal and kind not in _ALWAYS_TRANSLATED:
            *_, (frame, _) = traceback.walk_tb(behind.__traceback__)
            if Path(frame.f_code.co_filename).name not in _TRANSLATED.get(kind, ()):
                raise AssertionError(f"a handler hid {behind!r}") from behind


def use(f, verify=True):
    """Do with a file all that a user might."""
    with may_refuse():
        with ptfmt.open(f, verify=verify, limits=LIMITS) as checkpoint:
            _use_open(checkpoint)
        # Each of these parses the file again, so they take turns.
        if zlib.crc32(f) % 3:
            ptfmt.load(f, verify=verify, limits=LIMITS)
        else:
            for problem in ptfmt.verify(f, limits=LIMITS).problems:
                check_refusal(problem)


def _use_open(checkpoint):
    checkpoint.missing()
    for name in list(checkpoint)[:8]:
        with may_refuse():
            _use_tensor(checkpoint[name])
    with may_refuse():
        tree = checkpoint.tree
        if isinstance(tree, ptfmt.Opaque):
            assert repr(tree).isprintable()
            with may_refuse():
                tree.to_plain()
        ptfmt.save(tree, _SmallFile(), allow_globals=checkpoint.foreign_globals)


class _SmallFile:
    """Stops a save that rightly goes on for long, such as that of a huge, assembled tensor."""

    size = 0

    def write(self, data):
        self.size += len(data)
        LIMITS.check("expansion_bytes", self.size, "the copy")


def _use_tensor(tensor):
    assert repr(tensor).isprintable()
    assert tensor.nbytes >= 0
    for reader in _READERS:
        if hasattr(type(tensor), reader):
            with may_refuse():
                getattr(tensor, reader)(*[0] * (reader == "to_padded"))
    if type(tensor) is ptfmt.Tensor and tensor.ndim and tensor.shape[-1]:
        tensor[..., -1]
