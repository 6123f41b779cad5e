"""Other containers than torch's zip, each beside the library that people read it with.

python benchmarks/containers.py [--mib 512] [--count 20000] [--rounds 7]
"""

from __future__ import annotations

import argparse
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import torch
from harness import MiB, describe_machine, interleave, print_table

import ptfmt

Case = tuple[str, Callable[[], object], str, Callable[[], object]]


def weights(count: int, elements: int) -> dict[str, np.ndarray]:
    """Rounded as trained weights often are, so that they compress a little."""
    normal = np.random.default_rng(0).standard_normal
    rounded = (normal(elements, np.float32).astype(np.float16) for _ in range(count))
    return {f"layers.{n}.weight": values.astype(np.float32) for n, values in enumerate(rounded)}


def shapes(path: Path) -> object:
    with ptfmt.open(path) as ck:
        return [tensor.shape for tensor in ck.values()]


def safetensors_shapes(path: Path) -> object:
    with safetensors.safe_open(path, "numpy") as file:
        return [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118


def numpy_load(path: Path) -> object:
    with np.load(path) as file:
        return dict(file)


def deflate(source: Path, target: Path) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), compresslevel=1)


def cases(arrays: dict[str, np.ndarray], folder: Path) -> Iterator[Case]:
    safe, npz, plain, packed = (folder / n for n in ("m.safetensors", "m.npz", "m.pt", "z.pt"))
    safetensors.numpy.save_file(arrays, safe)
    np.savez(npz, **arrays)
    ptfmt.save(arrays, plain)
    deflate(plain, packed)
    yield "list safetensors", lambda: shapes(safe), "safetensors", lambda: safetensors_shapes(safe)
    for what, path, peer, load in (
        ("safetensors", safe, "safetensors", safetensors.numpy.load_file),
        (".npz", npz, "numpy", numpy_load),
        ("a deflated .pt", packed, "torch", torch.load),
    ):
        yield f"load {what}", lambda p=path: ptfmt.load(p), peer, lambda p=path, f=load: f(p)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="the size of the large model")
    parser.add_argument("--count", type=int, default=20_000, help="the number of small tensors")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(describe_machine("torch", "safetensors"), end="\n\n")
    models = {
        f"{options.mib} MiB in 32 tensors": (32, options.mib * MiB // 128),
        f"{options.count:,} tensors of 1 KiB": (options.count, 256),
    }
    rows = []
    for model, size in models.items():
        with tempfile.TemporaryDirectory() as folder:
            for task, ours, peer, theirs in cases(weights(*size), Path(folder)):
                times = interleave({"ptfmt": ours, peer: theirs}, options.rounds)
                ratio = times[peer].median / times["ptfmt"].median
                rows.append((model, task, times["ptfmt"], f"{peer}: {times[peer]}", f"{ratio:.2f}"))
    print_table(("Model", "Task", "ptfmt", "Peer", "Peer / ptfmt"), rows)


if __name__ == "__main__":
    main()
