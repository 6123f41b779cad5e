"""Saving to a URL, so that the old object is there until the new one is whole."""

from __future__ import annotations

import errno
import io
import os
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._errors import UnsupportedError
from .._limits import GiB, MiB
from .connections import forget, is_file, resolve
from .hub import BUCKETS
from .locations import AZURE, GOOGLE, S3, WEB, Location, as_os_errors
from .sink import AtomicFileSink, Sink
from .tasks import Task, finish, run_to_its_end
from .temporary import naming_the_folder
from .threads import PIECE, ranges
from .width import REQUEST, max_requests

# On these, a file is sent under another name, since sending it may empty the old one at once.
# Google's zonal buckets do that, and gcsfs has no public way to tell them from the others.
_RENAMING = ("ftp", "sftp", "ssh", "memory", "local", *GOOGLE)
_COMMITTING = (*S3, *AZURE, "hf")  # These show an upload only once it is whole.

_MAX_PARTS = 10_000
_MIN_PART_SIZE = 5 * MiB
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

    _upload: dict[str, str] | None = None  # its id, for as long as it is open

    def __init__(self, location: Location, committed: Callable[[], None]) -> None:
        from .s3 import S3Object

        self.name = location.name
        self._object = S3Object(location)
        self._committed = committed
        self._expected = 0
        self._sent = 0  # bytes before `_part`
        self._part = io.BytesIO()
        self._sending: deque[Task] = deque()
        self._receipts: list[dict[str, Any]] = []
        self._process = os.getpid()

    def __del__(self) -> None:
        # For a sink that was never left. S3 would keep its parts, and charge for them.
        if self._upload is not None and self._process == os.getpid():
            Task(self.discard).start()

    def expect(self, size: int) -> None:
        if size > _MAX_PARTS * _MAX_PART_SIZE:
            raise UnsupportedError(
                f"{size:,} bytes are more than S3 takes in one object; write shards", file=self.name
            )
        self._expected = size

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        for start, stop in ranges(self._sent + self._part.tell(), offset, PIECE):
            self.write_at(start, bytes(stop - start))
        # Some stores, such as R2, want all parts of one size.
        is_fixed = getattr(self._object.filesystem, "fixed_upload_size", False)
        rest = memoryview(data)
        while rest:
            size = part_size(0 if is_fixed else self._sent, self._expected)
            if self._part.tell() >= size:
                self._send_part()
            else:
                rest = rest[self._part.write(rest[: size - self._part.tell()]) :]

    def _send_part(self) -> None:
        if self._upload is None:
            run_to_its_end(self._begin)
        data, self._part = self._part.getvalue(), io.BytesIO()
        width = max_requests()
        # They take the memory that reads do, unless that leaves too few.
        while len(self._sending) >= max(width * REQUEST // len(data), min(width, 4)):
            self._collect()
        number = len(self._receipts) + len(self._sending) + 1
        self._sending.append(Task(partial(_send, self._object, self._upload, number, data)))
        self._sending[-1].start()
        self._sent += len(data)

    def _begin(self) -> None:
        self._upload = {"UploadId": self._object.call("create_multipart_upload")["UploadId"]}

    def _collect(self) -> None:
        self._receipts.append(self._sending[0].result())
        finish([self._sending.popleft()])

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
            self._object.call("put_object", Body=self._part.getvalue())
        else:
            parts = {"Parts": self._receipts}
            self._object.call("complete_multipart_upload", MultipartUpload=parts, **self._upload)
            self._upload = None

    def discard(self) -> None:
        try:
            finish(self._sending)
        finally:
            upload, self._upload = self._upload, None
            if upload is not None:
                with suppress(OSError):
                    run_to_its_end(partial(self._object.call, "abort_multipart_upload", **upload))


def _send(target: Any, upload: Any, number: int, data: bytes) -> dict[str, Any]:
    """Returns what S3 must be told of the part in the end."""
    with target.gate.passing():
        reply = target.call("upload_part", PartNumber=number, Body=data, **upload)
    checksum = f"Checksum{target.filesystem.s3_additional_kwargs.get('ChecksumAlgorithm')}"
    return {"PartNumber": number, **{key: reply[key] for key in ("ETag", checksum) if key in reply}}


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
                    self._send_as(f"{folder}{slash}.{os.urandom(8).hex()}.tmp")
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
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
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
