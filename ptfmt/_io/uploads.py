"""Saving to a URL, so that the old object is there until the new one is whole."""

from __future__ import annotations

import errno
import os
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import UnsupportedError
from .._limits import GiB, MiB
from .connections import forget, is_file, resolve
from .hub import BUCKETS
from .locations import AZURE, GOOGLE, S3, WEB, Location, as_os_errors
from .maps import HUGE_PAGE
from .names import temporary_name
from .sink import AtomicFileSink, Sink
from .source import folder_error
from .tasks import Task, Workers, cancel, run_to_its_end
from .temporary import naming_the_folder
from .threads import PIECE, ranges
from .width import max_requests

if TYPE_CHECKING:
    from .s3 import S3Object

# On these, a file is sent under another name, since sending it may empty the old one at once.
# Google's zonal buckets do that, and gcsfs has no public way to tell them from the others.
_RENAMING = ("ftp", "sftp", "ssh", "memory", "local", *GOOGLE)
_COMMITTING = (*S3, *AZURE, "hf")  # These show an upload only once it is whole.

_MAX_PARTS = 10_000
_MIN_PART_SIZE = 8 * MiB
_MAX_PART_SIZE = 5 * GiB
_PLANNED_PARTS = 9_000  # the rest are for a file that turns out longer than was said
_GROWTH = 1_000  # with no plan, a part is this fraction of what came before: 5 TiB in 8,000 parts


def open_upload(location: Location, committed: Callable[[], None]) -> Sink:
    """`committed` is called once the store may have the new object."""
    if location.scheme in WEB:
        raise UnsupportedError("HTTP can only be read; save to a path or an object store")
    return (_StreamedUpload if location.scheme in S3 else _StagedUpload)(location, committed)


def check_replaceable(location: Location) -> None:
    """Refuse to write over an object where a failed upload could lose it."""
    if location.scheme not in (*_RENAMING, *_COMMITTING):
        raise UnsupportedError(
            "this store is not known to replace a file in one step, so a failure could lose it",
            file=location.name,
            advice="write to a new name, or remove the old file first",
        )


def part_size(offset: int, expected: int) -> int:
    """S3 takes only so many parts, and they are held in memory, so they are as small as may be."""
    size = max(expected // _PLANNED_PARTS, offset // _GROWTH if offset > expected else 0)
    return min(max(-(-size // MiB) * MiB, _MIN_PART_SIZE), _MAX_PART_SIZE)


class _StreamedUpload(Sink):
    """To S3, in parts that are sent at once while the next are written."""

    _upload: Task | None = None  # It gives the id, and is never stopped, or that would be lost.

    def __init__(self, location: Location, committed: Callable[[], None]) -> None:
        from .s3 import S3Object

        self.name = location.name
        self._object = S3Object(location)
        self._committed = committed
        self._workers = Workers()
        self._expected = 0
        self._sent = 0  # bytes before `_part`
        self._part = memoryview(b"")
        self._filled = 0
        self._sending: deque[tuple[Task, memoryview]] = deque()
        self._receipts: list[dict[str, Any]] = []
        self._process = os.getpid()

    def __del__(self) -> None:
        # For a sink that was never left. S3 would keep its parts, and charge for them.
        if self._upload is not None and self._process == os.getpid():
            Workers().start(Task(self.discard))

    def expect(self, size: int) -> None:
        if size > _MAX_PARTS * _MAX_PART_SIZE:
            raise UnsupportedError(
                f"{size:,} bytes are more than S3 takes in one object; write shards", file=self.name
            )
        self._expected = size

    def buffer_at(self, offset: int, size: int) -> memoryview | None:
        start = offset - self._sent
        return self._part[start : start + size] if start + size <= len(self._part) else None

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        for start, stop in ranges(self._sent + self._filled, offset, PIECE):
            self.write_at(start, bytes(stop - start))
        rest = memoryview(data)
        while rest:
            if self._filled == len(self._part):
                self._next_part()
            room = np.asarray(self._part[self._filled :][: len(rest)])
            room[:] = rest[: len(room)]  # numpy releases the GIL, and copies nothing onto itself.
            self._filled += len(room)
            rest = rest[len(room) :]

    def _next_part(self) -> None:
        if self._filled:
            self._send_part()
        # Some stores, such as R2, want all parts of one size.
        is_fixed = getattr(self._object.filesystem, "fixed_upload_size", False)
        size, width = part_size(0 if is_fixed else self._sent, self._expected), max_requests()
        # Larger parts are fewer, so that they take no more memory, unless that leaves too few.
        most = max(width * _MIN_PART_SIZE // size, min(width, 4))
        if self._sending and self._sending[0][0].done.is_set():
            self._part = self._collect()
        while len(self._sending) >= most:
            self._part = self._collect()
        if len(self._part) != size:
            # Only memory that begins at a huge page is all in huge pages, which are quick to fill.
            memory = np.empty(size + HUGE_PAGE, np.uint8)
            self._part = memory[-memory.ctypes.data % HUGE_PAGE :][:size].data

    def _send_part(self) -> None:
        if self._upload is None:
            self._upload = Task(partial(self._object.call, "create_multipart_upload"))
            self._workers.start(self._upload)
        number = len(self._receipts) + len(self._sending) + 1
        send = partial(_send, self._object, self._upload, number, self._part[: self._filled])
        self._sending.append((Task(send), self._part))
        self._workers.start(self._sending[-1][0])
        self._sent += self._filled
        self._part, self._filled = memoryview(b""), 0

    def _collect(self) -> memoryview:
        """Wait for the oldest part, and give its memory."""
        task, buffer = self._sending[0]
        self._receipts.append(task.result())
        self._sending.popleft()
        return buffer

    def commit(self) -> None:
        if self._upload is not None:
            self._send_part()
        while self._sending:
            self._collect()
        try:
            run_to_its_end(self._publish)
        finally:
            self._committed()

    def _publish(self) -> None:
        if self._upload is None:
            self._object.call("put_object", Body=bytes(self._part[: self._filled]))
        else:
            parts = {"Parts": self._receipts}
            self._object.call(
                "complete_multipart_upload", MultipartUpload=parts, **_id(self._upload)
            )
            self._upload = None

    def discard(self) -> None:
        with ExitStack() as steps:  # They run from the last to the first, whatever each raises.
            steps.callback(self._abort)
            steps.callback(self._workers.close)
            cancel([task for task, _ in self._sending])

    def _abort(self) -> None:
        upload, self._upload = self._upload, None
        if upload is not None and upload.done.is_set():
            with suppress(OSError):
                run_to_its_end(partial(self._object.call, "abort_multipart_upload", **_id(upload)))


def _id(upload: Task) -> dict[str, str]:
    return {"UploadId": upload.result()["UploadId"]}


def _send(target: S3Object, upload: Task, number: int, data: memoryview) -> dict[str, Any]:
    return target.send_part(_id(upload), number, data)


class _StagedUpload(AtomicFileSink):
    """To any other store, where merely opening a path may empty it: a local copy comes first."""

    def __init__(self, location: Location, committed: Callable[[], None]) -> None:
        self._location, self._committed = location, committed
        self._filesystem, self._path = resolve(location, fresh=True)  # no reader shares it
        self._check_name()
        self._folder = tempfile.TemporaryDirectory(prefix="ptfmt-")
        self._copy = os.path.join(
            self._folder.name, "upload" + os.path.splitext(self._path)[1][:20]
        )
        super().__init__(self._copy, fsync=False)
        self.name = location.name

    def _named_in_errors(self, *refusals: int) -> Any:
        return naming_the_folder()  # It is not the store that is full.

    def _check_name(self) -> None:
        """A store of which nothing is known takes only new names."""
        if self._location.scheme not in (*_RENAMING, *_COMMITTING):
            with as_os_errors(self._location.name):
                if is_file(self._filesystem, self._path):
                    check_replaceable(self._location)

    def commit(self) -> None:
        super().commit()
        self._check_name()
        scheme = self._location.scheme
        try:
            with as_os_errors(self.name):
                if scheme == "hf":
                    self._commit_to_the_hub()
                elif scheme in _COMMITTING:
                    self._filesystem.put_file(self._copy, self._path)
                elif scheme in _RENAMING:
                    folder, slash, _ = self._path.rpartition("/")
                    self._send_as(folder + slash + temporary_name())
                else:
                    self._send_as(self._path)
        finally:
            self._committed()

    def _commit_to_the_hub(self) -> None:
        """Its `put_file` would commit as much as it had copied when it failed."""
        from huggingface_hub import HfApi

        api = HfApi(endpoint=self._filesystem.endpoint, token=self._filesystem.token)
        place = self._filesystem.resolve_path(self._path)
        if self._location.url.startswith(BUCKETS):
            api.batch_bucket_files(place.bucket_id, add=[(self._copy, place.path)])
        else:
            fields = ("path_in_repo", "repo_id", "repo_type", "revision")
            api.upload_file(path_or_fileobj=self._copy, **{f: getattr(place, f) for f in fields})

    def _send_as(self, first_name: str) -> None:
        filesystem, scheme = self._filesystem, self._location.scheme
        if filesystem.isdir(self._path):
            raise folder_error(self.name)
        try:
            # A zonal bucket would otherwise leave the object open for appending.
            closed = {"finalize_on_close": True} if scheme in GOOGLE else {}
            filesystem.put_file(self._copy, first_name, **closed)
            if first_name == self._path:
                return
            forget(filesystem, first_name)
            sent, size = filesystem.size(first_name), os.path.getsize(self._copy)
            if sent != size:
                cause = f"the server kept {sent:,} of the {size:,} bytes that it was sent"
                raise OSError(errno.EIO, cause, self.name)
            if scheme == "memory":  # Its `mv`, like Google's, takes brackets for a pattern.
                filesystem.cp_file(first_name, self._path)
                filesystem.rm_file(first_name)
            else:
                getattr(filesystem, "mv_file", filesystem.mv)(first_name, self._path)
        except BaseException:
            # The old connection may be in the middle of a transfer.
            with suppress(Exception):
                resolve(self._location, fresh=True)[0].rm_file(first_name)
            raise

    def discard(self) -> None:
        try:
            super().discard()
        finally:
            self._folder.cleanup()
