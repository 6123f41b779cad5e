"""The fuzzer's harnesses, driven briefly by seeded mutations, and the inputs that it once found."""

import ast
import functools
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptfmt
from fuzz import fast_path
from fuzz.oracle import use
from fuzz.targets import TARGETS
from ptfmt._pickling.globals import known, registry
from ptfmt._pickling.read.tensor_runs import TensorRuns
from tests.support import capped
from tests.support.cases import CASES
from tests.support.samples import MODEL

FINDINGS = sorted((capped.ROOT / "fuzz" / "findings").glob("*/*"))

edits = st.tuples(st.floats(0, 1), st.integers(0, 2), st.binary(max_size=2))


@functools.cache
def seeds(target):
    return list(TARGETS[target].seeds())


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=settings.default.max_examples // 4)
@given(st.integers(0, 999), st.lists(edits, max_size=3))
def test_a_few_edits_to_a_seed(target, choice, edits):
    data = seeds(target)[choice % len(seeds(target))]
    for share, removed, added in edits:
        at = int(share * len(data))
        data = data[:at] + added + data[at + removed :]
    TARGETS[target].run(data)


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_what_the_fuzzer_found(path):
    TARGETS[path.parent.name].run(path.read_bytes())


def test_the_oracle_sees_through_the_interpreters_handler():
    with mock.patch.dict(
        registry.COMMON.builders, {known.TENSOR_V2: lambda context, args: args[99]}
    ):
        with pytest.raises(ptfmt.CorruptError):
            ptfmt.load(MODEL)
        with pytest.raises(AssertionError, match="a handler hid IndexError"):
            use(MODEL)


def test_the_comparison_would_notice_a_fast_path_that_is_wrong():
    take = TensorRuns._take

    def take_wrongly(runs, batch, run):
        taken = take(runs, batch, run)
        runs._machine.stack[-1].requires_grad ^= True
        return taken

    for seed in seeds("fast_path"):
        with mock.patch.object(TensorRuns, "_take", take_wrongly), pytest.raises(AssertionError):
            fast_path.compare(seed)


def test_no_parser_catches_everything():
    """A handler for any exception must pass it on, or faults would pass for refusals."""
    folders = (
        "_zip",
        "_containers",
        "_formats",
        "_pickling",
        "_filling",
        "_storage",
        "_tensors",
        "_tree",
    )
    for folder in folders:
        paths = list((capped.ROOT / "ptfmt" / folder).rglob("*.py"))
        assert paths, folder
        for path in paths:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ExceptHandler):
                    caught = ast.unparse(node.type) if node.type else "BaseException"
                    if {"Exception", "BaseException"} & set(caught.strip("()").split(", ")):
                        assert ast.unparse(node.body[-1]) == "raise", f"{path}:{node.lineno}"


@pytest.mark.slow
def test_no_refusal_rests_on_an_assert():
    paths = sorted((CASES / "invalid").rglob("*.pt"))
    with capped.server("-O") as measure:
        for path in paths:
            with pytest.raises(ptfmt.Error) as caught:
                ptfmt.load(path)
            assert measure("load", path).message == str(caught.value)
