"""This checkout of ptfmt beside another, to show that a change made nothing slower.

    git worktree add ../before COMMIT
    python benchmarks/versions.py ../before [--rounds N] [WORD ...]

With words, only the rows that contain one are run.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import workloads
from harness import compare_checkouts

import ptfmt

WORK = {
    "open many": "[t.shape for t in ptfmt.open('many.pt').values()]",
    "load many": "ptfmt.load('many.pt')",
    "save many": "ptfmt.save(loaded('many.pt'), 'out.pt')",
    "save many, lazy": "ptfmt.save(ptfmt.open('many.pt').tree, 'out.pt')",
    "read many, one by one": "[t.numpy() for t in ptfmt.open('many.pt').values()]",
    "verify many": "ptfmt.verify('many.pt')",
    "convert many to safetensors": "ptfmt.convert('many.pt', 'out.safetensors')",
    "convert many to bfloat16": "ptfmt.convert('many.pt', 'out.pt', dtype='bfloat16')",
    "load tiny, 1,000 times": "[ptfmt.load('tiny.pt') for _ in range(1000)]",
    "load large": "ptfmt.load('large.pt')",
    "save large": "ptfmt.save(loaded('large.pt'), 'out.pt')",
    "save large, lazy": "ptfmt.save(ptfmt.open('large.pt').tree, 'out.pt')",
    "verify large": "ptfmt.verify('large.pt')",
    "convert large to safetensors": "ptfmt.convert('large.pt', 'out.safetensors')",
    "convert large to bfloat16": "ptfmt.convert('large.pt', 'out.pt', dtype='bfloat16')",
    "column slice, the first": "ptfmt.open('matrix.pt')['w'][:, :1024]",
    "column slice, unchecked": "ptfmt.open('matrix.pt', verify=False)['w'][:, :1024]",
    "load deflated": "ptfmt.load('deflated.pt')",
    "load npz": "ptfmt.load('arrays.npz')",
    "load safetensors": "ptfmt.load('many.safetensors')",
    "skeleton of many": "ptfmt.save(loaded('many.pt'), 'out.pt', skip_data=True)",
    "fill rows": "fill_rows()",
    "new process, one tensor": """run('-c', 'import ptfmt; ptfmt.open("tiny.pt")["a"].numpy()')""",
    "new process, ls": "run('-m', 'ptfmt', 'ls', 'tiny.pt')",
}

SETUP = """
import functools, subprocess, sys, numpy as np, ptfmt
loaded = functools.lru_cache(1)(ptfmt.load)
def run(*words):
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
def fill_rows():
    ptfmt.create({"w": ptfmt.empty((4096, 8192), "float32")}, "out.pt")
    row = np.ones(8192, np.float32)
    with ptfmt.open("out.pt", "r+") as skeleton:
        for at in range(4096):
            skeleton["w"][at] = row
"""


def make_files(folder: Path) -> None:
    ptfmt.save(workloads.many(), folder / "many.pt")
    ptfmt.convert(folder / "many.pt", folder / "many.safetensors")
    ptfmt.save(workloads.large(), folder / "large.pt")
    ptfmt.save({"a": np.ones(3), "b": np.ones(4)}, folder / "tiny.pt")
    ptfmt.save({"w": np.ones((16384, 8192), np.float32)}, folder / "matrix.pt")
    sizes = [1 << 20] * 16 + [100] * 1000
    arrays = {str(n): np.arange(size, dtype=np.float32) for n, size in enumerate(sizes)}
    np.savez(folder / "arrays.npz", **arrays)
    ptfmt.save(arrays, folder / "stored.pt")
    with (
        zipfile.ZipFile(folder / "stored.pt") as stored,
        zipfile.ZipFile(folder / "deflated.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out,
    ):
        for name in stored.namelist():
            out.writestr(name, stored.read(name))
    os.sync()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_intermixed_args()
    work = {name: code for name, code in WORK.items() if any(word in name for word in args.words)}
    with tempfile.TemporaryDirectory() as folder:
        make_files(Path(folder))
        compare_checkouts(args.other, work, SETUP, folder, args.rounds)


if __name__ == "__main__":
    main()
