"""What it costs that no value is returned before its storage's CRC has matched.

    git worktree add ../before COMMIT
    python benchmarks/checked_reads.py ../before [--mib N] [--rounds N]

A first slice should take little more than a `verify` of its storage. Later slices, and a whole load
or save, should take no longer than in a checkout that does not check slices.
"""

from __future__ import annotations

import argparse
import io
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import MiB, compare_checkouts, describe_machine, interleave, print_table

import ptfmt

COLUMNS = 4096
INDICES = {"one row": np.s_[7], "a list of rows": [3, 14, 15], "64 columns": np.s_[:, :64]}

LATER = {
    "1,000 later rows": "[checked[at % len(checked)] for at in range(1000)]",
    "64 later columns": "checked[:, :64]",
    "1,000 rows in workers, checked before": "rows_in_workers(checked)",
    "1,000 rows in workers, checked by each": "rows_in_workers(unread)",
    "load": "ptfmt.load('matrix.pt')",
    "save": "ptfmt.save(loaded, 'out.pt')",
    "save, lazy": "ptfmt.save(ptfmt.open('matrix.pt').tree, 'out.pt')",
}

# The workers start before any check, so they learn of one only from a pickled tensor. `unread` is
# in a file of its own, which they check during the setup, and must not check again for each task.
SETUP = """
import multiprocessing, operator, ptfmt
pool = multiprocessing.get_context("spawn").Pool(2)
def rows_in_workers(tensor):
    tasks = [(tensor, at % len(tensor)) for at in range(1000)]
    pool.starmap(operator.getitem, tasks, chunksize=1)
checked, unread = ptfmt.open("matrix.pt")["w"], ptfmt.open("copy.pt")["w"]
checked[0]
rows_in_workers(unread)
loaded = ptfmt.load("matrix.pt")
"""


def first_slice(path: Path, index: Any) -> object:
    with ptfmt.open(path) as checkpoint:
        return checkpoint["w"][index]


def first_reads(path: Path, rounds: int) -> None:
    contenders = {
        "verify": partial(ptfmt.verify, path),
        **{name: partial(first_slice, path, index) for name, index in INDICES.items()},
        "load(mmap=True)": partial(ptfmt.load, path, mmap=True),
    }
    times = interleave(contenders, rounds)
    rows = [[name, t, f"{t.median / times['verify'].median:.2f}"] for name, t in times.items()]
    print_table(["First read", "time", "ratio to verify"], rows)


class CountingFile(io.RawIOBase):
    """A file with no descriptor, so that every read comes through here."""

    def __init__(self, file: io.FileIO) -> None:
        self.file, self.count = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self.file.readinto(buffer)
        self.count += count
        return count


def bytes_for_two_slices(path: Path, index: Any, verify: bool) -> list[int]:
    counts = []
    with io.FileIO(path) as raw, CountingFile(raw) as file:
        tensor = ptfmt.open(file, verify=verify)["w"]
        for _ in range(2):
            file.count = 0
            tensor[index]
            counts.append(file.count)
    return counts


def bytes_read(path: Path, matrix: Any) -> None:
    rows = []
    for name, index in INDICES.items():
        first, later = bytes_for_two_slices(path, index, verify=True)
        unchecked, _ = bytes_for_two_slices(path, index, verify=False)
        rows.append([name, *(f"{n:,}" for n in (matrix[index].nbytes, first, later, unchecked))])
    print_table(["Bytes read for", "its own", "first", "later", "first, verify=False"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--mib", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(describe_machine(), end="\n\n")
    shape = args.mib * MiB // (4 * COLUMNS), COLUMNS
    matrix = np.random.default_rng(0).random(shape, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "matrix.pt")
        for target in (path, path.with_name("copy.pt")):
            ptfmt.save({"w": matrix}, target, fsync=True)
        first_reads(path, args.rounds)
        bytes_read(path, matrix)
        compare_checkouts(args.other, LATER, SETUP, folder, args.rounds)


if __name__ == "__main__":
    main()
