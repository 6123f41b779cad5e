"""Writing the planned files of a conversion: in turn, or each as a task for an executor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._checkpoint import Checkpoint, opened_of
from .._io.forks import new_token
from .._io.opening import display_name, path_of
from .._io.sink import Sink
from .._io.targets import INDEX, Destination, Place
from .._io.threads import Meter, Progress
from .._storage.storage import Storage, files_of, shared_with_workers
from .._tensors.rounding import Tally
from .sources import TREE

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future


class Output(Protocol):
    """One file, planned. It can be pickled if its tensors can."""

    path: str
    nbytes: int

    def write(self, sink: Sink, meter: Meter) -> None: ...

    def storages(self) -> list[Storage]:
        """Those that it reads."""


class Index(NamedTuple):
    """The file that lists the shards."""

    path: str
    text: bytes


def write_files(
    outputs: Sequence[Output],
    index: Index | None,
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


def _files_read(source: Checkpoint | None, outputs: Sequence[Output]) -> Iterator[str]:
    """A tree was opened from no file, but its lazy tensors lie in some."""
    if source is not None and source.format != TREE:
        yield from opened_of(source).reading.paths
        return
    for file in files_of(storage for output in outputs for storage in output.storages()):
        yield file.path or file.name


class _Task:
    """It is pickled in one piece, so that a worker's tensors count in the worker's tally."""

    def __init__(self, output: Output, place: Place, tally: Tally) -> None:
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
