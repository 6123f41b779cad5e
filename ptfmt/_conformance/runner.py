"""Giving the cases to a reader or a writer, and judging what comes back."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import __version__
from .._errors import Error, MissingPackageError
from .._load import open as open_checkpoint
from .._pickling.globals.known import HARMLESS
from .._save import save
from .._skeleton.finalizing import finalize
from .._torch_check import check
from .._torch_check.release_rules import release_number
from .cases import Case
from .comparison import MalformedError, difference, without_numpy
from .description import Node
from .programs import Program
from .ptfmt_describer import describe_checkpoint
from .torch_process import Torch
from .verdicts import Crashed, Outcome, Refused, Result, Suite, Wrong
from .writer_rules import broken_rule

Attempt = Callable[[Case], None]
"""Returns if the subject got the case right, and raises an `Outcome` if not."""
Compare = Callable[[Node, object], "str | None"]
Write = Callable[[Case, Path], None]

_PTFMT = f"ptfmt {__version__}"
_compare_strictly = partial(difference, strict=True)
# torch is made to load everything onto the CPU.
_compare_ignoring_device = partial(difference, strict=True, ignore={"device"})


def run_ptfmt(cases: Sequence[Case]) -> list[Suite]:
    """ptfmt is held to every detail, and must give back torch's own files byte for byte."""

    def reads(case: Case) -> None:
        _judge(case, _ptfmt_read(case.path), _compare_strictly)

    def writes(case: Case) -> None:
        with _written(case, _ptfmt_write) as path:
            _judge_file(case, path, _compare_strictly)
            _judge_bytes(case, path)

    return [_run(f"{_PTFMT} reads", reads, cases), _run(f"{_PTFMT} writes", writes, _valid(cases))]


def run_reader(reader: Program, cases: Sequence[Case], strict: bool, jobs: int) -> Suite:
    def reads(case: Case) -> None:
        _judge(case, reader.read(case), partial(difference, strict=strict))

    return _run("reader", reads, cases, jobs)


def run_writer(
    writer: Program, cases: Sequence[Case], strict: bool, jobs: int, *, exact: bool = False
) -> Suite:
    compare = _compare_strictly if strict else partial(difference, details=False)

    def writes(case: Case) -> None:
        with _written(case, writer.write) as path:
            _judge_file(case, path, compare)
            if exact:
                _judge_bytes(case, path)

    return _run("writer", writes, _valid(cases), jobs)


def run_torch(torch: Torch, cases: Sequence[Case]) -> list[Suite]:
    """torch reads the cases, then each of torch and ptfmt reads what the other saves."""

    def load(case: Case, path: Path, **request: object) -> object:
        # Only the kit's own valid cases ever meet the unrestricted loader.
        safe = case.torch["weights_only"] or not case.valid
        reply = torch.load(path, case.torch["imports"], weights_only=safe, **request)
        if "crash" in reply:
            raise Crashed(reply["crash"])
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["value"]

    def reads(case: Case) -> None:
        _judge(case, load(case, case.path), _compare_ignoring_device)

    def resave(case: Case, target: Path) -> None:
        load(case, case.path, save_as=str(target), describe=False)

    def writes(case: Case) -> None:
        with _written(case, resave) as path:
            _judge(case, _read_back(path), _compare_ignoring_device)

    def reads_ours(case: Case) -> None:
        with _written(case, _ptfmt_write) as path:
            _judge(case, load(case, path), _allowing_numpy_replaced(_compare_ignoring_device))

    name = f"torch {torch.release}"
    roles = {
        "reads": _run(f"{name} reads", reads, cases),
        "writes": _run(f"{name} writes", writes, _valid(cases)),
        "reads ptfmt's": _run(f"{name} reads what {_PTFMT} writes", reads_ours, _valid(cases)),
    }
    return [_with_departures(suite, role, torch.release) for role, suite in roles.items()]


def departures(release: str) -> list[Node]:
    """Where that release of torch is known to depart from the specification."""
    listed = json.loads(Path(__file__).with_name("departures.json").read_bytes())["departures"]
    number = release_number(release)
    return [
        entry
        for entry in listed
        if release_number(entry.get("from", "0.0")) <= number
        and ("before" not in entry or number < release_number(entry["before"]))
    ]


def _with_departures(suite: Suite, role: str, release: str) -> Suite:
    known = [entry for entry in departures(release) if role in entry.get("roles", [role])]

    def mark(result: Result) -> Result:
        if result.correct:
            return result
        for entry in known:
            if entry["verdict"] == result.verdict and any(map(result.case.matches, entry["cases"])):
                return replace(result, departure=entry["reason"])
        return result

    return Suite(suite.title, [mark(result) for result in suite.results])


def _valid(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.valid]


def _run(title: str, attempt: Attempt, cases: Sequence[Case], jobs: int = 1) -> Suite:
    def run_one(case: Case) -> Result:
        try:
            attempt(case)
        except Outcome as outcome:
            return Result(case, outcome.verdict, str(outcome))
        return Result(case, "right")

    pool = ThreadPoolExecutor(jobs)
    try:
        results = pool.map(run_one, cases) if jobs > 1 else map(run_one, cases)
        return Suite(title, list(results))
    finally:
        pool.shutdown(cancel_futures=True)


def _judge(case: Case, value: object, compare: Compare) -> None:
    if case.value is None:
        if not isinstance(value, dict) or "type" not in value:
            raise Crashed("gave neither a description nor a refusal")
        raise Wrong(f"accepted a file with a fault. {case.about}")
    try:
        found = compare(case.value, value)
    except MalformedError as error:
        raise Crashed(str(error)) from None
    if found:
        raise Wrong(found)


def _allowing_numpy_replaced(compare: Compare) -> Compare:
    """`weights_only` refuses numpy values, so a writer may keep them or replace them."""

    def compare_either(expected: Node, actual: object) -> str | None:
        if not compare(expected, actual):
            return None
        return compare(without_numpy(expected), actual)

    return compare_either


def _judge_file(case: Case, path: Path, compare: Compare) -> None:
    _judge(case, _read_back(path), _allowing_numpy_replaced(compare))
    rule = broken_rule(case, path)
    if rule is not None:
        raise Wrong(rule)


def _judge_bytes(case: Case, path: Path) -> None:
    """Where the case is `torch.save`'s own output, the copy must be the same bytes."""
    if case.origin != "default" or without_numpy(case.value) != case.value:
        return
    ours, torchs = path.read_bytes(), case.path.read_bytes()
    if ours != torchs:
        pairs = enumerate(zip(ours, torchs, strict=False))
        at = next((at for at, (a, b) in pairs if a != b), min(len(ours), len(torchs)))
        raise Wrong(f"the values are right, but the bytes are not torch's from byte {at} on")


@contextmanager
def _written(case: Case, write: Write) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ptfmt-") as folder:
        path = Path(folder, "archive.pt")  # Its name gives the prefix that the cases have.
        write(case, path)
        if not path.is_file():
            raise Crashed("wrote no file")
        yield path


def _read_back(path: Path) -> Node:
    try:
        return _ptfmt_read(path)
    except Refused as refusal:
        if isinstance(refusal.__context__, MissingPackageError):  # It says nothing of the file.
            raise
        raise Wrong(f"wrote an invalid file: {refusal}") from None


@contextmanager
def _ptfmt_outcomes() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Refused(error.cause) from None
    except Exception as error:
        raise Crashed(f"ptfmt raised {error!r}") from None


def _ptfmt_read(path: Path) -> Node:
    """As torch does, it takes the zeros of a skeleton for its values."""
    with _ptfmt_outcomes(), open_checkpoint(path, assume_complete=True) as opened:
        return describe_checkpoint(opened)


def _ptfmt_write(case: Case, target: Path) -> None:
    with _ptfmt_outcomes():
        source = case.path
        if "skeleton" in case.name:
            # ptfmt copies a skeleton's bytes only once it has been told that they are the data.
            source = shutil.copyfile(source, target.with_name("sealed.pt"))
            finalize(source, assume_filled=True)
        unsafe = [found.name for found in check(source).problems if found.kind == "global"]
        if unsafe:  # Another library's call may stand for a builtin, which is saved as itself.
            unsafe += map(str, HARMLESS)
        with open_checkpoint(source) as opened:
            # As in torch, only a skeleton can hold a meta storage.
            skip_data = case.name == "valid/meta/storage"
            save(
                opened.tree, target, allow_globals=unsafe, skip_data=skip_data, whole_storages=True
            )
