"""A file that `pickle.dump` wrote, with its tensors' bytes inside the pickle."""

from __future__ import annotations

from .._errors import Error, UnsupportedError
from .._io.source import Source
from .._pickling.read.unpickler import unpickle
from .reading import Contents, Reading, TrailingBytes

_JOBLIB_ARRAYS = [
    f"{package}.numpy_pickle.{name}"
    for package in ("joblib", "sklearn.externals.joblib")
    for name in ("NumpyArrayWrapper", "NDArrayWrapper")
]
_STREAM_ENTRY = "torch.distributed._serialization._Entry"


def read_plain_pickle(source: Source, reading: Reading) -> Contents:
    try:
        tree, end = unpickle(source, reading.context)
    except Error:
        _refuse_joblib(reading)
        raise
    _refuse_joblib(reading)
    if _STREAM_ENTRY in reading.foreign and end < source.size:
        raise UnsupportedError(
            "this is the private streaming format of torch.distributed._serialization, which may "
            "change with any release of torch",
            advice="read it with that module's _streaming_load, and save it with torch.save",
        )
    # Giving only the first of several pickles would lose the rest without a word.
    if source.size - end > 2 or source.read(end, source.size - end).strip():
        raise TrailingBytes(
            f"{source.size - end:,} bytes follow the pickle that ends at byte {end:,}",
            end=end,
            advice="the file is damaged, or is in some program's own format",
        )
    return Contents(tree, "pickle")


def _refuse_joblib(reading: Reading) -> None:
    """joblib puts an array's bytes between two opcodes, or in a file beside the pickle."""
    if any(name in reading.foreign for name in _JOBLIB_ARRAYS):
        from .damage.diagnosis import joblib_error

        raise joblib_error() from None
