"""Lazy tensors beside torch: averaging, casting, fusing and transposing, with peak memory.

    python benchmarks/lazy.py [--mib 1024] [--matrices 256 2560] [--rounds 3] [--folder DIR]

Each job is a new process, which reads its checkpoints and writes the result. It is timed after its
imports, so torch is not charged for starting up. About four times the largest size is needed on
disk, and as much as the largest matrix in the folder for temporary files.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np
from harness import MiB, describe_machine, print_table, run_python

import ptfmt
from ptfmt import lazy

LAYERS = 4

PROGRAM = """
import sys, time
{imports}
report, target, *sources = sys.argv[1:]
start, cpu = time.perf_counter(), time.process_time()
{job}
with open(report, "w") as file:
    print(time.perf_counter() - start, time.process_time() - cpu, file=file)
"""
IMPORTS = {"ptfmt": "import ptfmt; from ptfmt import lazy", "torch": "import torch"}

AVERAGE = {
    "ptfmt": """
cks = [ptfmt.open(path) for path in sources]
mean = lambda a, b, c: (a + b + c) / 3
ptfmt.save({k: lazy.elementwise(mean, *(ck[k] for ck in cks)) for k in cks[0]}, target)
""",
    "torch": """
a, b, c = [torch.load(path) for path in sources]
torch.save({k: (a[k] + b[k] + c[k]) / 3 for k in a}, target)
""",
}
CAST = {
    "ptfmt": """
ptfmt.save({k: lazy.astype(t, "bfloat16") for k, t in ptfmt.open(sources[0]).items()}, target)
""",
    "torch": """
torch.save({k: t.bfloat16() for k, t in torch.load(sources[0]).items()}, target)
""",
}
FUSE = {
    "ptfmt": f"""
ck = ptfmt.open(sources[0])
fused = [lazy.concatenate([ck[f"{{n}}.{{x}}"] for x in "qkv"]) for n in range({LAYERS})]
ptfmt.save([lazy.transpose(t) for t in fused], target)
""",
    "torch": f"""
ck = torch.load(sources[0])
fused = [torch.cat([ck[f"{{n}}.{{x}}"] for x in "qkv"]) for n in range({LAYERS})]
torch.save([t.T.contiguous() for t in fused], target)
""",
}
TRANSPOSE = {
    "ptfmt": 'ptfmt.save({"w": lazy.transpose(ptfmt.open(sources[0])["w"])}, target)',
    "torch": 'torch.save({"w": torch.load(sources[0])["w"].T.contiguous()}, target)',
}
CONVERT = {
    "ptfmt": 'ptfmt.convert(sources[0], target + ".safetensors")',
    "torch": """
from safetensors.torch import save_file
save_file({"w": torch.load(sources[0])["w"].contiguous()}, target + ".safetensors")
""",
}


def noise(nbytes, seed):
    """A square float32 matrix that repeats a few random rows, so that it is quick to make."""
    side = math.isqrt(nbytes // 4)
    rows = np.random.default_rng(seed).standard_normal((61, side), np.float32)

    def block(slices):
        return rows[np.arange(side)[slices[0]] % len(rows), slices[1]]

    return lazy.from_function(block, (side, side), "float32")


def measure(job, sources, folder, rounds):
    """The cells of one row. The contenders take turns, and each figure is a median."""
    report, results = folder / "report", folder / "results"
    results.mkdir(exist_ok=True)
    runs = {name: [] for name in job}
    for _ in range(rounds):
        for name, code in job.items():
            program = PROGRAM.format(imports=IMPORTS[name], job=code)
            usage = run_python(program, report, results / "out", *sources)
            runs[name].append([*map(float, report.read_text().split()), usage.peak_mib])
            for path in results.iterdir():
                path.unlink()
    ours, theirs = ([*map(statistics.median, zip(*runs[name], strict=True))] for name in IMPORTS)
    cells = [(f"{wall:.2f}", f"{cpu:.2f}", f"{peak:.0f}") for wall, cpu, peak in (ours, theirs)]
    return [*cells[0], *cells[1], f"{theirs[0] / ours[0]:.1f}"]


def checkpoint_rows(folder, mib, rounds):
    names = [f"{layer}.{part}" for layer in range(LAYERS) for part in "qkv"]
    sources = [folder / f"step{step}.pt" for step in range(3)]
    for seed, path in enumerate(sources):
        ptfmt.save({name: noise(mib * MiB // len(names), seed) for name in names}, path)
    yield f"average three of {mib:,} MiB", *measure(AVERAGE, sources, folder, rounds)
    yield f"cast {mib:,} MiB to bfloat16", *measure(CAST, sources[:1], folder, rounds)
    yield f"fuse and transpose {mib:,} MiB", *measure(FUSE, sources[:1], folder, rounds)
    for path in sources:
        path.unlink()


def matrix_rows(folder, mib, rounds):
    source, matrix = folder / "matrix.pt", noise(mib * MiB, 0)
    ptfmt.save({"w": matrix}, source)
    yield f"transpose one matrix of {mib:,} MiB", *measure(TRANSPOSE, [source], folder, rounds)
    source.unlink()
    view = ptfmt.Tensor.from_storage(matrix.storage, "float32", matrix.shape, matrix.stride[::-1])
    ptfmt.save({"w": view}, source)
    label = f"convert a transposed one of {mib:,} MiB"
    yield label, *measure(CONVERT, [source], folder, rounds)
    source.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mib", type=int, default=1024, help="the size of each checkpoint")
    parser.add_argument("--matrices", type=int, nargs="*", default=[256, 2560], help="in MiB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to put the files")
    args = parser.parse_args()
    print(describe_machine("torch"), end="\n\n")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        rows = list(checkpoint_rows(Path(folder), args.mib, args.rounds))
        for mib in args.matrices:
            rows += matrix_rows(Path(folder), mib, args.rounds)
    columns = ["s", "CPU s", "peak MiB"]
    print_table(["job", *columns, *(f"torch: {c}" for c in columns), "times faster"], rows)


if __name__ == "__main__":
    main()
