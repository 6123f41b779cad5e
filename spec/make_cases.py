"""Regenerate spec/cases with torch 2.13.0: `python spec/make_cases.py [FOLDER]`.

torch writes each file, and each expected value is read off the objects that it was given. Then a
fresh torch loads every file, and what it did is recorded. ptfmt's reader and writer take no part.
"""

import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from observing import RELEASE, observe
from recipes import containers, invalid, kinds, objects, other_libraries, tensors, values, zip64

from ptfmt._conformance.description import VERSION, to_text
from ptfmt._conformance.torch_process import Torch

RECIPES = {
    "valid/dense": lambda: [*tensors.dense(), *zip64.valid()],
    "valid/views": tensors.views,
    "valid/dtypes": tensors.dtypes,
    "valid/values": values.values,
    "valid/sparse": lambda: [*kinds.sparse(), *containers.sparse_skeleton()],
    "valid/quantized": kinds.quantized,
    "valid/nested": kinds.nested,
    "valid/meta": kinds.meta,
    "valid/marks": objects.marks,
    "valid/objects": lambda: [*objects.objects(), *other_libraries.valid()],
    "valid/skeleton": containers.skeleton,
    "valid/containers": containers.containers,
    "invalid/dense": invalid.dense,
    "invalid/views": invalid.views,
    "invalid/dtypes": invalid.dtypes,
    "invalid/values": invalid.values,
    "invalid/sparse": invalid.sparse,
    "invalid/quantized": invalid.quantized,
    "invalid/nested": invalid.nested,
    "invalid/meta": invalid.meta,
    "invalid/marks": invalid.marks,
    "invalid/objects": lambda: [*invalid.objects(), *other_libraries.invalid()],
    "invalid/skeleton": invalid.skeleton,
    "invalid/containers": lambda: [*invalid.containers(), *zip64.invalid()],
}


def make(root, torch_field):
    """`torch_field` takes a case's path and its value, which is None for an invalid case."""
    warnings.simplefilter("ignore")
    for folder, recipes in RECIPES.items():
        cases = list(recipes())
        shutil.rmtree(root / folder, ignore_errors=True)
        (root / folder).mkdir(parents=True)
        for case in cases:
            path = root / folder / f"{case.name}.pt"
            with path.open("xb") as file:
                file.write(case.data)
            fields = {"version": VERSION, "about": case.about, "origin": case.origin}
            fields["torch"] = torch_field(path, case.value)
            if case.value:
                fields["value"] = case.value
            path.with_suffix(".json").write_bytes(f"{to_text(fields)}\n".encode())
        print(f"{folder}: {len(cases)}")


def main(root):
    if torch.__version__.split("+")[0] != RELEASE:
        sys.exit(f"the cases are made with torch {RELEASE}, not {torch.__version__}")
    with Torch() as oracle:
        make(root, partial(observe, oracle))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "cases")
