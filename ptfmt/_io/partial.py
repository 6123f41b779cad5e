"""The folder in which a skeleton is filled, out of sight of whatever loads its name.

`model.pt.partial/` holds `model.pt`, or shards and `model.pt.index.json`, and the journal. That one
file or index is its *main* file. It comes last and goes first, so a folder without it is only
litter, and no step needs undoing after a kill. Whoever moves files in or out holds its `turn`.

Every reader imports this module, so what only writers need is imported late.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from functools import partial

from .in_place import AbsentIsFine, names_in, remove_if_empty, status_of, sync_path
from .names import INDEX, SHARD_NUMBERS, is_staging, is_temporary, staging_name
from .replacing import remove_file, replace_file
from .sink import check_writable, sync_folder
from .threads import run_jobs

SUFFIX = ".partial"
_SHARD = rf"{SHARD_NUMBERS}\.[\w.]+$"
_SYNCS = 16  # at once, so that they share the disk's flushes


class PartialFolder:
    """That of the checkpoint at `name`, which is absolute. It need not exist."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = name + SUFFIX
        self.file = os.path.join(self.path, os.path.basename(name))
        self.index = self.file + INDEX

    @staticmethod
    def for_file(path: str) -> PartialFolder:
        """A symbolic link stays, and what it points to is replaced."""
        return PartialFolder(os.path.realpath(path))

    @staticmethod
    def for_shards(path: str) -> PartialFolder:
        folder, name = os.path.split(path)
        return PartialFolder(os.path.join(os.path.realpath(folder), name))

    @staticmethod
    def of(path: str) -> PartialFolder:
        """The one that holds the skeleton of a checkpoint or its index, if any does."""
        found = PartialFolder.for_shards(path.removesuffix(INDEX))
        return found if found.main() else PartialFolder.for_file(path)

    @staticmethod
    def around(file: str) -> PartialFolder | None:
        """The one that a file is in, going by the name alone."""
        folder = os.path.dirname(file) if SUFFIX in file else ""
        return PartialFolder(folder.removesuffix(SUFFIX)) if folder.endswith(SUFFIX) else None

    def path_of(self, shard: str) -> str:
        """Where a shard lies, or with "" the one file."""
        return os.path.join(self.path, shard) if shard else self.file

    def main(self) -> str | None:
        return next(filter(_is_file, (self.file, self.index)), None)

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Wait until no other process is making, sealing or unsealing the checkpoint."""
        from .locks import exclusive

        return exclusive(self.file + ".lock")

    def has_journal(self) -> bool:
        from .journal_folder import JournalFolder

        return JournalFolder.latest(self.file).number > 0

    def old_file(self, name: str) -> str | None:
        """The file whose permissions a new one of this name is to have. It must be replaceable."""
        own = os.path.join(os.path.dirname(self.name), name)
        old = next(filter(_is_file, (own, self.name, self.name + INDEX)), None)
        if old is not None:
            check_writable(old, old)
        return old

    @contextlib.contextmanager
    def staging(self) -> Iterator[str]:
        """Gives a folder to write new files in, so that a failure costs no earlier skeleton."""
        staging = os.path.join(self.path, staging_name())
        try:
            os.makedirs(staging)
            yield staging
            _remove_staging(staging)
        except BaseException:
            with contextlib.suppress(OSError):
                _remove_staging(staging)
                remove_if_empty(self.path)
            raise

    def take(self, files: Sequence[str]) -> None:
        """Move files in, once their journal is there. The main one must be the last."""
        run_jobs([partial(sync_path, file) for file in files], _SYNCS)
        for file in files:
            if file == files[-1]:
                sync_folder(self.path)
            os.rename(file, os.path.join(self.path, os.path.basename(file)))
        sync_folder(self.path)
        sync_folder(os.path.dirname(self.path))

    def publish(self, shards: Sequence[str]) -> list[str]:
        """Give the files their name, and return their paths.

        Shards are linked, and not moved, so that it can start again if it is killed.
        """
        from .targets import Destination

        folder = os.path.dirname(self.name)
        if not shards:
            with Destination(self.name).writing():
                replace_file(self.file, self.name)
                sync_folder(folder)
            return [self.name]
        with open(self.index, "rb") as file:
            index = file.read()
        own = list(map(self.path_of, shards))
        paths = [os.path.join(folder, shard) for shard in shards]
        with Destination(self.name, paths).writing(index) as places:
            for path, place in zip(own, places, strict=True):
                place.link_to(path)
            sync_folder(folder)
        sync_path(self.name + INDEX)
        # An attempt that was killed has left links under temporary names.
        for name in filter(is_temporary, names_in(folder)):
            with AbsentIsFine():
                if any(os.path.samefile(os.path.join(folder, name), path) for path in own):
                    remove_file(os.path.join(folder, name))
        sync_folder(folder)
        remove_file(self.index)
        return paths

    def discard(self, keep: str = "") -> None:
        """Give up the skeleton in it, and `clear` it."""
        if not os.path.islink(self.path):
            for path in self.file, self.index:
                with AbsentIsFine():
                    remove_file(path)
        self.clear(keep)

    def clear(self, keep: str = "") -> None:
        """Remove litter, but for the folder `keep`, and then the folder. A skeleton stays whole."""
        from .journal_folder import remove_journal

        if os.path.islink(self.path) or self.main():
            return
        for name in names_in(self.path):
            path = os.path.join(self.path, name)
            if is_staging(name) and path != keep:
                _remove_staging(path)
            elif re.search(_SHARD, name):
                with AbsentIsFine():
                    remove_file(path)
        remove_journal(self.file)
        remove_if_empty(self.path)


def file_named(path: str, *, unfinished_first: bool) -> str:
    """What to open for a name: its file, the index of its shards, or its unfinished skeleton."""
    if not unfinished_first and has_content(path):
        return path
    sealed = next(filter(has_content, (path, path + INDEX)), None)
    if sealed is not None and not unfinished_first:
        return sealed
    return PartialFolder.of(path).main() or sealed or path


def is_superseded(path: str) -> bool:
    return PartialFolder.of(path).main() is not None


def forget_skeleton(path: str) -> str:
    """Remove an unfinished skeleton of this name, and any journal. Gives the file's real path."""
    from .journal_folder import remove_journal

    PartialFolder.of(path).discard()
    real = os.path.realpath(path)
    remove_journal(real)
    return real


def link_count(path: str) -> int:
    return os.stat(path).st_nlink


def _is_file(path: str) -> bool:
    status = status_of(path)
    return status is not None and stat.S_ISREG(status.st_mode)


def has_content(path: str) -> bool:
    """An empty file, as `mkstemp` leaves, only holds the name."""
    status = status_of(path)
    return status is not None and (status.st_size > 0 or not stat.S_ISREG(status.st_mode))


def _remove_staging(staging: str) -> None:
    if not os.path.islink(staging):
        for name in names_in(staging):
            with AbsentIsFine():
                remove_file(os.path.join(staging, name))
        remove_if_empty(staging)
