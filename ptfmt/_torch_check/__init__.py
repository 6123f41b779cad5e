"""`check`: would `torch.load(weights_only=True)` take this file?

One dry run of torch's loader lists what the file needs, and `release_rules` says which releases
meet each need. Nothing is imported from torch, or from anything that the file names.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from .._errors import CorruptError, Error, LimitError
from .._io.opening import Input, display_name, is_url, open_source, path_of
from .._io.partial import PartialFolder, file_named
from .._limits import Budget, Limits
from .._load import open as open_checkpoint
from .._opaque import Global
from .._pickling.globals.code_runners import runs_code
from .._text import escape
from . import advice, container, release_rules
from .container import SourceFile
from .findings import Fault, Findings


@dataclass(frozen=True)
class Obstacle:
    """One reason why torch would raise.

    `kind` is "format", "record", "opcode", "global" or "value". `cure` is a line of Python to run
    before `torch.load` if `cured_by_code` is true, and advice in words if not. `runs_code` marks a
    global that is known to be a way for a file to run code.
    """

    kind: str
    name: str
    cause: str
    cure: str
    cured_by_code: bool = False
    runs_code: bool = False

    def __str__(self) -> str:
        return escape(f"{self.kind} {escape(self.name)}: {self.cause}. Cure: {self.cure}", None)


@dataclass(frozen=True)
class Compatibility:
    """What `check` found. `releases` are those of the compared ones that load the file as it is."""

    torch_version: str
    problems: tuple[Obstacle, ...]
    releases: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def since(self) -> str | None:
        """The first release that loads the file as it is. A later one may not: see `releases`."""
        return self.releases[0] if self.releases else None

    @property
    def cure(self) -> str | None:
        """Python that makes torch load the file, or None if no code is enough.

        It lets the file call what it names, so read it before you run it.
        """
        if not all(problem.cured_by_code for problem in self.problems):
            return None
        return "\n".join(dict.fromkeys(problem.cure for problem in self.problems))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verb = "loads" if self.ok else "refuses"
        lines = [f"torch {escape(self.torch_version)} {verb} this with weights_only=True"]
        return "\n".join(lines + [f"  {problem}" for problem in self.problems])


def check(
    f: Input,
    *,
    torch_version: str = release_rules.REFERENCE,
    limits: Limits | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Compatibility:
    """Whether that release of torch would load `f` with `weights_only=True`, and if not, why.

    The answer is for a process that has imported only `torch`, and passes `map_location="cpu"`.
    It says what torch does, not whether the file is sound or safe: torch checks no CRC.
    """
    release = release_rules.checked_release(torch_version)
    findings = Findings(Budget(limits))
    try:
        _examine(f, findings, storage_options)
    except Error as error:
        raise error.at(file=display_name(f)) from None
    runners = set(filter(runs_code, findings.globals))

    def obstacles(release: release_rules.Release) -> tuple[Obstacle, ...]:
        fields = advice.obstacles(findings, release)
        found = [Obstacle(*each, runs_code=each[1] in runners) for each in fields]
        return tuple(sorted(found, key=lambda obstacle: not obstacle.runs_code))

    loading = (
        name for name in release_rules.RELEASES if not obstacles(release_rules.release_number(name))
    )
    return Compatibility(torch_version, obstacles(release), tuple(loading))


def _examine(f: Input, findings: Findings, options: dict[str, Any] | None) -> None:
    try:
        source = open_source(f, options)
    except IsADirectoryError:
        cure = "give it a file in the folder, or make one with `ptfmt convert`"
        findings.faults.append(Fault("format", "a folder", "torch.load reads only a file", cure))
        return
    except OSError:  # The path may lead into an archive, or be a pattern. If not, this raises too.
        _diagnose(f, findings, options)
        return
    with closing(source):
        findings.budget.input_bytes = source.size
        again = f if path_of(f) else SourceFile(source)
        if not container.scan(source, findings):
            _diagnose(again, findings, options)
        elif findings.faults and findings.faults[0].kind == "format":
            found = _opened(again, findings, options)
            if isinstance(found, Error) and found._advice is not None:
                findings.faults[0].cure = found._advice.command
        elif _has_safetensors_name(f):
            findings.need("format", release_rules.MISNAMED)


def _has_safetensors_name(f: Input) -> bool:
    """torch tells formats by their content, but for this one."""
    return (path_of(f) or "").endswith(".safetensors")


def _is_unfinished(f: Input) -> bool:
    path = path_of(f)
    if path is None or is_url(path):
        return False
    return PartialFolder.of(path).main() == file_named(path, unfinished_first=False)


def _opened(f: Input, findings: Findings, options: dict[str, Any] | None) -> str | Error:
    """The format in which ptfmt reads a file that torch cannot, or why ptfmt cannot either."""
    limits = findings.budget.limits
    try:
        with open_checkpoint(f, assume_complete=True, limits=limits, storage_options=options) as ck:
            foreign = [] if ck.format == "sharded" else ck.foreign_globals
    except LimitError:
        raise
    except Error as error:
        return error
    findings.has_foreign = bool(foreign)
    for name in filter(runs_code, foreign):
        module, _, qualname = name.rpartition(".")
        findings.need_global(Global(module, qualname))
    return ck.format


def _diagnose(f: Input, findings: Findings, options: dict[str, Any] | None) -> None:
    """Say what a file is, when it is in none of torch's formats."""
    found = _opened(f, findings, options)
    if isinstance(found, Error):
        cure = "get another copy" if isinstance(found, CorruptError) else "give it one checkpoint"
        cure = cure if found._advice is None else found._advice.command
        findings.faults.append(Fault("format", "unknown", found._problem, cure))
    elif _is_unfinished(f):
        cure = "fill it, and run `ptfmt finalize`"
        findings.faults.append(Fault("format", "a skeleton", "no file has this name yet", cure))
    elif found == "safetensors" and _has_safetensors_name(f):
        findings.need("format", release_rules.SAFETENSORS)
    elif found in ("zip", "legacy", "tar", "torchscript"):
        findings.faults.append(Fault("format", "a wrapper", "torch.load does not unpack it"))
    else:
        cure = "make a .pt of it with `ptfmt convert`"
        findings.faults.append(Fault("format", found, "torch.load does not read it", cure))
