"""ptfmt beside torch, safetensors, ztensor, ptloader and plain I/O.

    python benchmarks/compare.py [SECTION ...] [--rounds N] [--folder DIR]

torch writes every .pt file that is read here. safetensors works on its own format. Before any
timing, each reader's result is compared with the arrays that were saved.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import ptloader
import safetensors.numpy
import torch
import workloads
import ztensor
from harness import MiB, Timing, describe_machine, interleave, print_table, run_python
from workloads import State
from zlib_ng import zlib_ng

import ptfmt

PEERS = ("ptfmt", "torch", "safetensors", "ztensor", "ptloader", "plain I/O")
Contenders = Mapping[str, Callable[[], Any]]

# Each gets the path and a tensor's name, and touches every byte of that tensor.
ONE_TENSOR = {
    "ptfmt": "import ptfmt; ptfmt.open(path)[name].numpy().max()",
    "torch": "import torch; torch.load(path, mmap=True)[name].max()",
    "safetensors": "import safetensors as s; s.safe_open(path, 'np').get_tensor(name).max()",
    "ztensor": "import numpy, ztensor; f = ztensor.open(path); numpy.from_dlpack(f[name]).max()",
    "ptloader": "import ptloader; ptloader.load(path)[name].max()",
}
ARGUMENTS = "import sys; path, name = sys.argv[1:]; "


class Files:
    """One workload in each format."""

    def __init__(self, folder: Path, state: State) -> None:
        self.state = state
        self.tensors = {name: torch.from_numpy(array) for name, array in state.items()}
        self.pt, self.safetensors = str(folder / "in.pt"), str(folder / "in.safetensors")
        self.out = folder / "out.pt"
        torch.save(self.tensors, self.pt)
        safetensors.numpy.save_file(state, self.safetensors)
        os.sync()

    def listers(self) -> Contenders:
        def from_safetensors() -> list[Any]:
            file = safetensors.safe_open(self.safetensors, "np")
            return [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118

        def shapes(tensors: Any) -> tuple[Any, list[Any]]:
            return tensors, [tensor.shape for tensor in tensors.values()]

        return {
            "ptfmt": lambda: shapes(ptfmt.open(self.pt)),
            "torch": lambda: shapes(torch.load(self.pt, mmap=True)),
            "safetensors": from_safetensors,
            "ztensor": lambda: shapes(ztensor.open(self.pt)),
            "ptloader": lambda: shapes(ptloader.load(self.pt)),
        }

    def loaders(self) -> Contenders:
        def from_ztensor() -> State:  # it maps the file, so a copy is what reads the data
            with ztensor.open(self.pt) as file:
                return {name: np.from_dlpack(file[name]).copy() for name in file}

        loaders: Contenders = {
            "ptfmt": partial(ptfmt.load, self.pt),
            "torch": partial(torch.load, self.pt),
            "safetensors": partial(safetensors.numpy.load_file, self.safetensors),
            "ztensor": from_ztensor,
            "ptloader": partial(ptloader.load, self.pt),
        }
        for reader, load in loaders.items():
            loaded = load()
            if not all(np.array_equal(loaded[name], a) for name, a in self.state.items()):
                raise RuntimeError(f"{reader} read wrong values")
        return {**loaders, "plain I/O": partial(read_on_threads, self.pt)}

    def savers(self) -> Contenders:
        def write_plainly() -> None:
            with self.out.open("wb") as file:
                file.writelines(array.data for array in self.state.values())

        return {
            "ptfmt": partial(ptfmt.save, self.state, self.out),
            "torch": partial(torch.save, self.tensors, self.out),
            "safetensors": partial(safetensors.numpy.save_file, self.state, self.out),
            "plain I/O": write_plainly,
        }

    def remove_output(self) -> None:
        self.out.unlink(missing_ok=True)

    def drop_from_cache(self) -> None:
        for path in (self.pt, self.safetensors):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_on_threads(path: str) -> np.ndarray[Any, Any]:
    """The floor for a load: the file's bytes into new memory and their CRCs, with no parsing."""
    out, step = np.empty(os.path.getsize(path), np.uint8), 16 * MiB
    with open(path, "rb") as file, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:

        def read(start: int) -> int:
            crc = 0
            for at in range(start, min(start + step, len(out)), MiB):
                piece = out[at : at + MiB]
                os.preadv(file.fileno(), [piece], at)
                crc = zlib_ng.crc32(piece, crc)
            return crc

        list(pool.map(read, range(0, len(out), step)))
    return out


class Run:
    """Each public method is a section, which adds rows to the tables."""

    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.rounds = folder, rounds
        self.times: dict[str, dict[str, Timing]] = {}
        self.peaks: dict[str, dict[str, float]] = {}
        self.growth: list[list[str]] = []

    def many(self) -> None:
        files = Files(self.folder, workloads.many())
        self._time("open many, list every shape", files.listers())
        self._load_and_save("many", files)

    def large(self) -> None:
        files = Files(self.folder, workloads.large())
        self._load_and_save("large", files)
        self._time("load large, cold cache", files.loaders(), files.drop_from_cache)
        read_on_threads(files.pt), read_on_threads(files.safetensors)
        self._in_new_processes("new process, one tensor of large", ONE_TENSOR, files)
        whole = {name: f"import {name}; {name}.load(path)" for name in ("ptfmt", "torch")}
        whole["ptloader"] = "import ptloader; ptloader.load(path)"
        self._in_new_processes("new process, load large", whole, files)

    def model(self) -> None:
        self._load_and_save("GPT-2", Files(self.folder, workloads.real_model()))

    def scaling(self) -> None:
        states = {str(self.folder / f"{n}.pt"): workloads.many(n) for n in (20_000, 200_000)}
        out = self.folder / "out.pt"
        for path, state in states.items():
            ptfmt.save(state, path)
        floor = run_python("import ptfmt; ptfmt.load, ptfmt.save").peak_mib
        actions: dict[str, tuple[Callable[[str], Any], str]] = {
            "open": (ptfmt.open, "ptfmt.open(path)"),
            "load": (ptfmt.load, "ptfmt.load(path)"),
            "save": (lambda p: ptfmt.save(states[p], out), "ptfmt.save(ptfmt.load(path), name)"),
        }
        for work, (action, code) in actions.items():
            contenders = {path: partial(action, path) for path in states}
            few, more = interleave(contenders, self.rounds, lambda: out.unlink(True)).values()
            script = f"{ARGUMENTS}import ptfmt; {code}"
            small, big = (run_python(script, path, out).peak_mib - floor for path in states)
            times = [str(few), str(more), f"{more.median / few.median:.1f}x"]
            sizes = [f"{small:.0f} MiB", f"{big:.0f} MiB", f"{big / small:.1f}x"]
            self.growth.append([work, *times, *sizes])

    def _load_and_save(self, label: str, files: Files) -> None:
        self._time(f"load {label}", files.loaders())
        self._time(f"save {label}", files.savers(), files.remove_output)
        files.remove_output()

    def _time(self, work: str, contenders: Contenders, before: Any = None) -> None:
        print(work, file=sys.stderr)
        self.times[work] = interleave(contenders, self.rounds, before)

    def _in_new_processes(self, work: str, scripts: Mapping[str, str], files: Files) -> None:
        usages: dict[str, list[Any]] = {reader: [] for reader in scripts}
        for _ in range(self.rounds):
            for reader, script in scripts.items():
                path = files.safetensors if reader == "safetensors" else files.pt
                usages[reader].append(run_python(ARGUMENTS + script, path, "layers.32.weight"))
        self.times[work] = {r: Timing([u.seconds for u in runs]) for r, runs in usages.items()}
        self.peaks[work] = {r: median(u.peak_mib for u in runs) for r, runs in usages.items()}

    def report(self) -> None:
        rows = []
        for work, row in self.times.items():
            ratio = row["torch"].median / row["ptfmt"].median
            rows.append([work, f"**{ratio:.1f}x**", *(row.get(peer, "") for peer in PEERS)])
        print_table(["Work", "torch / ptfmt", *PEERS], rows)
        rows = [
            [work, *(f"{row[peer]:.0f} MiB" if peer in row else "" for peer in ONE_TENSOR)]
            for work, row in self.peaks.items()
        ]
        print_table(["Peak memory", *ONE_TENSOR], rows)
        times, peaks = ([f"{what}: 20,000", "200,000", "ratio"] for what in ("Time", "Memory"))
        print_table(["Work", *times, *peaks], self.growth)


def main() -> None:
    sections = ["many", "large", "model", "scaling"]
    parser = argparse.ArgumentParser(description="Compare ptfmt with its peers.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default: all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to put about 3 GiB of files")
    args = parser.parse_args()
    if not set(args.sections) <= set(sections):
        parser.error(f"the sections are {', '.join(sections)}")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        run = Run(Path(folder), args.rounds)
        for section in args.sections or sections:
            getattr(run, section)()
    print(describe_machine("zlib-ng", "torch", "safetensors", "ztensor", "ptloader"), end="\n\n")
    run.report()


if __name__ == "__main__":
    main()
