"""Regenerate spec/cases with torch 2.13.0: `python spec/make_cases.py [FOLDER]`.

torch writes each file, and each expected value is read off the objects that it was given. Then a
fresh torch loads every file, and what it did is recorded. ptfmt's reader and writer take no part.
"""

import shutil
import sys
import warnings
from pathlib import Path

import torch
from recipes import containers, invalid, kinds, objects, tensors, values

from ptfmt.conformance.comparison import difference
from ptfmt.conformance.description import VERSION, to_text
from ptfmt.conformance.torch_process import Torch

RELEASE = "2.13.0"
RECIPES = {
    "valid/dense": tensors.dense,
    "valid/views": tensors.views,
    "valid/dtypes": tensors.dtypes,
    "valid/values": values.values,
    "valid/sparse": kinds.sparse,
    "valid/quantized": kinds.quantized,
    "valid/nested": kinds.nested,
    "valid/meta": kinds.meta,
    "valid/marks": objects.marks,
    "valid/objects": objects.objects,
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
    "invalid/skeleton": invalid.skeleton,
    "invalid/containers": invalid.containers,
}


def observe(oracle, path, case):
    """What torch does with the file: whether its safe loader takes it, and with what result."""
    imports = []
    reply = oracle.load(path, weights_only=True)
    for module in ("torch._dynamo", "torch.distributed.tensor"):
        if not reply["loaded"] and module.encode() in case.data:
            reply = oracle.load(path, [module], weights_only=True)
            imports = [module] if reply["loaded"] else []
    seen = {"release": RELEASE, "weights_only": reply["loaded"], "imports": imports}
    if case.value and not reply["loaded"]:
        reply = oracle.load(path, weights_only=False)
    if "crash" in reply:
        return seen | {"verdict": "crashed", "note": reply["crash"]}
    if "error" in reply:
        return seen | {"verdict": "refused", "note": reply["error"]}
    if not case.value:
        return seen | {"verdict": "wrong", "note": "loads with no error"}
    found = difference(case.value, reply["value"], strict=True, ignore={"device"})
    return seen | ({"verdict": "wrong", "note": found} if found else {"verdict": "right"})


def main(root):
    if torch.__version__.split("+")[0] != RELEASE:
        sys.exit(f"the cases are made with torch {RELEASE}, not {torch.__version__}")
    warnings.simplefilter("ignore")
    with Torch() as oracle:
        for folder, recipes in RECIPES.items():
            cases = list(recipes())
            shutil.rmtree(root / folder, ignore_errors=True)
            (root / folder).mkdir(parents=True)
            for case in cases:
                path = root / folder / f"{case.name}.pt"
                with path.open("xb") as file:
                    file.write(case.data)
                fields = {"version": VERSION, "about": case.about, "origin": case.origin}
                fields["torch"] = observe(oracle, path, case)
                if case.value:
                    fields["value"] = case.value
                path.with_suffix(".json").write_bytes(f"{to_text(fields)}\n".encode())
            print(f"{folder}: {len(cases)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "cases")
