"""The planned files of a conversion, which are written in turn or as tasks for an executor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._checkpoint import Checkpoint, opened_of
from .._errors import Error
from .._formats.flat import FlatEntry
from .._formats.table import Format
from .._io.forks import new_token
from .._io.names import INDEX
from .._io.opening import display_name, path_of
from .._io.sink import Sink
from .._io.targets import Destination, Place
from .._io.threads import Job, Meter, Progress
from .._save import Draft, top_folder
from .._storage.arrays import bytes_of
from .._storage.storage import Storage, files_of, shared_with_workers
from .._storage.transfer import Receiver, transfer
from .._tensors.dense import Tensor
from .._tensors.rounding import Tally
from .._tensors.streaming import chunks, values_of
from .sources import TREE

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future


class OutputFile(Protocol):
    """One file, planned. It can be pickled if its tensors can."""

    path: str
    nbytes: int

    def write(self, sink: Sink, meter: Meter) -> None: ...

    def storages(self) -> list[Storage]:
        """Those that it reads."""


class PtOutput:
    """One .pt file."""

    def __init__(
        self,
        tree: Any,
        path: str,
        *,
        alignment: int = 64,
        allowed: Collection[str] = (),
        whole_storages: bool,
        reserves: bool = False,
    ) -> None:
        self.path = path
        name = top_folder(path)
        self.draft = Draft(
            tree, name, alignment, allowed, allow_reserved=reserves, whole_storages=whole_storages
        )
        self.freed = self.draft.freed
        self.nbytes = sum(self.draft.keys.sizes)

    def write(self, sink: Sink, meter: Meter) -> None:
        write_draft(self.draft, self.nbytes, sink, meter)

    def storages(self) -> list[Storage]:
        return [payload for payload in self.draft.keys.payloads if isinstance(payload, Storage)]


def write_draft(draft: Draft, nbytes: int, sink: Sink, meter: Meter) -> None:
    """Write one of several files, whose data counts for `nbytes` on the meter."""
    start = meter.done

    def catch_up(done: int, total: int) -> None:
        """`total` counts the pickle too, which comes first."""
        meter.advance(max(start + nbytes - (total - done) - meter.done, 0))

    draft.write(sink, catch_up, skip_data=False)


class FlatOutput:
    """One file of tensors that the format is known to hold."""

    def __init__(
        self, tensors: Mapping[str, Any], path: str, format: Format, metadata: dict[str, str]
    ) -> None:
        self.path = path
        self.tensors: Mapping[str, Tensor] = tensors
        entries = [FlatEntry(name, tensor._dtype, tensor.shape) for name, tensor in tensors.items()]
        self.nbytes = sum(entry.nbytes for entry in entries)
        self.writer = format.flat_writer()(entries, metadata)

    def write(self, sink: Sink, meter: Meter) -> None:
        sink.expect(self.nbytes)
        self.writer.write(sink, _TensorValues(self.tensors, meter))

    def storages(self) -> list[Storage]:
        return [tensor.storage for tensor in self.tensors.values()]


class _TensorValues:
    """A `flat.Values`."""

    def __init__(self, tensors: Mapping[str, Tensor], meter: Meter) -> None:
        self._tensors = tensors
        self._meter = meter

    def pieces(self, name: str) -> Iterator[memoryview]:
        try:
            for chunk in chunks(self._tensors[name]):
                yield bytes_of(chunk).data
                self._meter.advance(chunk.nbytes)
        except Error as error:
            raise _named(error, self._tensors[name], name) from None

    def write_in_a_row(self, sink: Sink, offset: int, names: Iterable[str]) -> None:
        row = _EndToEnd(sink, offset, {name: self._tensors[name] for name in names})
        transfer(row.storages, row, self._meter)


class _EndToEnd(Receiver):
    """Writes tensors end to end."""

    writes = True

    def __init__(self, sink: Sink, offset: int, tensors: dict[str, Tensor]) -> None:
        self.in_order = not sink.positional
        self.storages = list(map(values_of, tensors.values()))
        self._sink = sink
        self._tensors = tensors
        self._offsets = list(accumulate((s.nbytes for s in self.storages), initial=offset))

    def take_batch(self, first: int, placed: list[Any]) -> Job:
        pairs = zip(self.storages[first : first + len(placed)], placed, strict=True)
        data = b"".join([block.data[start : start + s.nbytes] for s, (block, start) in pairs])
        return partial(self._sink.write_at, self._offsets[first], data)

    def take_piece(self, index: int, start: int, piece: memoryview) -> None:
        self._sink.write_at(self._offsets[index] + start, piece)

    def accepts_fault(self, index: int, error: Error) -> bool:
        name = list(self._tensors)[index]
        _named(error, self._tensors[name], name)
        return False


def _named(error: Error, tensor: Tensor, name: str) -> Error:
    """A tensor from a file has its name there. One in a tree has only the new one."""
    return error.at(file=tensor._file, tensor=tensor._name).at(tensor=name)


class IndexFile(NamedTuple):
    """The file that lists the shards."""

    path: str
    text: bytes


def write_files(
    outputs: Sequence[OutputFile],
    index: IndexFile | None,
    tally: Tally,
    *,
    source: Checkpoint | None = None,
    overwrite: bool | None,
    before_replacing: Callable[[], None] | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> list[str]:
    """Write one file, or shards and their index. Gives the paths, without secrets.

    `tally` is the one in which the outputs' tensors count as they round. `before_replacing` runs
    once all is written and counted; if it raises, the old target stays.
    """
    paths = [str(path_of(output.path)) for output in outputs]
    if index is None:
        target = Destination(paths[0], (), storage_options)
    else:
        target = Destination(str(path_of(index.path)).removesuffix(INDEX), paths, storage_options)
    target.check(overwrite, _files_read(source, outputs))
    meter = Meter(progress, sum(output.nbytes for output in outputs))
    accept = before_replacing or (lambda: None)
    text = None if index is None else index.text
    with target.writing(text, by_workers=executor is not None) as places:
        pairs = zip(outputs, places, strict=True)
        if executor is None:
            for output, place in pairs:
                with place.open() as sink:
                    output.write(sink, meter)
                    if output is outputs[-1]:  # A whole file takes its name as the sink closes.
                        accept()
        else:
            tasks = [_Task(output, place, tally) for output, place in pairs]
            with shared_with_workers(s for output in outputs for s in output.storages()):
                for counted in _run(tasks, executor, meter):
                    tally.merge(counted)
            accept()
    return list(map(display_name, target.files))


def _files_read(source: Checkpoint | None, outputs: Sequence[OutputFile]) -> Iterator[str]:
    """A tree was opened from no file, but its lazy tensors lie in some."""
    if source is not None and source.format != TREE:
        yield from opened_of(source).reading.paths
        return
    for file in files_of(storage for output in outputs for storage in output.storages()):
        yield file.path or file.name


class _Task:
    """It is pickled in one piece, so that a worker's tensors count in the worker's tally."""

    def __init__(self, output: OutputFile, place: Place, tally: Tally) -> None:
        self.output = output
        self._place = place
        self._tally = tally
        self._token = new_token()  # Dask would answer an equal task with the result that it has.

    def write_shard(self) -> Tally:
        with self._place.open() as sink:
            self.output.write(sink, Meter())
        return self._tally


def _run(tasks: list[_Task], executor: Executor, meter: Meter) -> list[Tally]:
    """Run them all, or raise the first failure. Either way, none is still writing afterwards."""
    from concurrent.futures import as_completed

    sizes: dict[Future[Tally], int] = {}
    try:
        for task in tasks:
            sizes[executor.submit(task.write_shard)] = task.output.nbytes
        for future in as_completed(sizes):
            future.result()
            meter.advance(sizes[future])
    except BaseException:
        _stop(list(sizes))
        raise
    return [future.result() for future in sizes]


def _stop(futures: list[Future[Tally]]) -> None:
    from concurrent.futures import wait

    # Dask's futures never say that they are running, and cancelling one does not stop its writes.
    if any(future.running() for future in futures):
        futures = [future for future in futures if not future.cancel()]
    wait([future for future in futures if not future.done()])
