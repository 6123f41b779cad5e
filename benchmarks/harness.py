"""What the benchmarks share: interleaved timing, measuring a child process, and tables.

Machines are noisy, so contenders take turns within one run and are compared as ratios.
"""

from __future__ import annotations

import gc
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

MiB = 1 << 20

# A child's ru_maxrss starts from its parent's size, so children are started by this small one.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss, os.waitstatus_to_exitcode(status))
"""

# Times each line that it is sent, and removes what that wrote under the name "out".
_TIMER = """
import gc, glob, os, shutil, sys, time
for line in sys.stdin:
    gc.collect()
    start = time.perf_counter()
    eval(line)
    seconds = time.perf_counter() - start
    for name in glob.glob("out.*"):
        (shutil.rmtree if os.path.isdir(name) else os.unlink)(name)
    print(seconds, flush=True)
"""


@dataclass(frozen=True)
class Timing:
    seconds: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return (high - low) / 2 / self.median

    def __str__(self) -> str:
        shown = f"{self.median:.2f} s" if self.median >= 1 else f"{self.median * 1000:.3g} ms"
        return f"{shown} ±{self.spread:.0%}"


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_mib: float


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    before: Callable[[], object] | None = None,
) -> dict[str, Timing]:
    """Time each contender `rounds` times, in rotating order, after one round to warm up.

    `before` runs ahead of every call. Neither it nor freeing the call's result is timed.
    """
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            if before is not None:
                before()
            gc.collect()
            start = time.perf_counter()
            result = contenders[name]()
            seconds[name].append(time.perf_counter() - start)
            del result
    return {name: Timing(values[1:]) for name, values in seconds.items()}


def run_child(command: Sequence[str | Path], statuses: Sequence[int] = (0,)) -> Usage:
    """The wall time and peak resident memory of a new process."""
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    seconds, peak, status = subprocess.check_output(launch, text=True).split()
    if int(status) not in statuses:
        raise RuntimeError(f"{command} ended with status {status}")
    return Usage(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024) / MiB)


def run_python(code: str, *args: str | Path) -> Usage:
    return run_child([sys.executable, "-c", code, *args])


def compare_checkouts(
    other: Path, work: Mapping[str, str], setup: str, folder: str, rounds: int
) -> None:
    """Time expressions with another checkout of ptfmt and with this one, and print the table.

    Each runs `setup` in a process of its own, and the two take turns. The ratio is the median of
    the rounds' own ratios, since a machine's speed drifts less within a round than between them. A
    time is the least of the rounds.
    """
    rows = []
    here = Path(__file__).parents[1]
    with _start_timer(other, setup, folder) as old, _start_timer(here, setup, folder) as new:
        for name, code in work.items():
            turns = [(_timed(old, code), _timed(new, code)) for _ in range(rounds)]
            ratio = statistics.median(before / after for before, after in turns)
            times = [f"{1000 * min(seconds):,.0f} ms" for seconds in zip(*turns, strict=True)]
            rows.append([name, f"{ratio:.2f}x", *times])
    print_table(["Work", "other / this", "other", "this"], rows)


def _start_timer(checkout: Path, setup: str, folder: str) -> subprocess.Popen[str]:
    if not (checkout / "ptfmt").is_dir():  # The installed ptfmt would be timed in its place.
        raise SystemExit(f"{checkout} is not a checkout of ptfmt")
    environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    pipe = subprocess.PIPE
    command = [sys.executable, "-c", setup + _TIMER]
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdin=pipe, stdout=pipe, text=True
    )


def _timed(timer: subprocess.Popen[str], code: str) -> float:
    assert timer.stdin is not None and timer.stdout is not None
    print(code, file=timer.stdin, flush=True)
    return float(timer.stdout.readline())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def describe_machine(*packages: str) -> str:
    """The hardware and versions that a table was measured with."""
    processor = platform.processor()
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            processor = line.partition(":")[2].strip()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = [f"{name} {metadata.version(name)}" for name in ("numpy", *packages)]
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{cores} cores of {processor}, {system}, {', '.join(versions)}"
