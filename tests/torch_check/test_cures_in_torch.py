"""What `check` advises for the objects that people save makes the real torch load them."""

import argparse
import collections
import configparser
import datetime
import decimal
import functools
import pathlib
import queue
import random
import re
import urllib.parse

import numpy as np
import pytest

import ptfmt
from tests.support.archives import with_pickle
from tests.support.pickles import dumps, name

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

ALLOWED = {
    "an exception": ValueError("diverged"),
    "an exception that Python 2 lacks": RecursionError("deep"),
    "an exception of a renamed module": configparser.NoSectionError("train"),
    "a class of a module that torch renames": queue.Queue,
    "an object of a module that it does not": urllib.parse.urlparse("s3://bucket/key"),
    "a function that has moved": functools.reduce,
    "builtins": [range(3), slice(1), ..., frozenset([1]), b"", int],
    "arguments": argparse.Namespace(out=pathlib.PurePosixPath("runs")),
    "numbers and dates": [decimal.Decimal(1), datetime.date(2020, 1, 1)],
    "Python's generator": random.Random(1),
    "numpy's values": [np.arange(3), np.float32(1), np.array(["a"]), np.add],
    "numpy's old generator": np.random.RandomState(1),
    "numpy's new generator": np.random.default_rng(1),
}


@pytest.fixture
def load_after(torch):
    """Runs a cure and loads the file, and then takes back what the cure allowed."""
    usual = torch.serialization.get_safe_globals()

    def load(cure, path):
        exec(cure, {"torch": torch})
        return torch.load(path, weights_only=True)

    yield load
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(usual)


@pytest.mark.parametrize("case", ALLOWED)
def test_the_lines_that_allow_a_value(torch, load_after, tmp_path, case):
    torch.save(ALLOWED[case], tmp_path / "a.pt")
    answer = ptfmt.check(tmp_path / "a.pt")
    assert not answer.ok
    assert type(load_after(answer.cure, tmp_path / "a.pt")) is type(ALLOWED[case])


def test_a_model_and_its_optimizer(torch, load_after, tmp_path):
    model = torch.nn.TransformerEncoderLayer(2, 1, 2, activation="gelu")
    torch.save([model, torch.optim.Adam], tmp_path / "a.pt")
    loaded, optimizer = load_after(ptfmt.check(tmp_path / "a.pt").cure, tmp_path / "a.pt")
    assert torch.equal(loaded.linear1.weight, model.linear1.weight)
    assert optimizer is torch.optim.Adam


@pytest.mark.parametrize("old", ["torch.nn.Linear", "pathlib._local.PurePath"])
def test_a_class_that_now_has_another_name(load_after, tmp_path, old):
    (tmp_path / "a.pt").write_bytes(with_pickle(dumps(name(old))))
    loaded = load_after(ptfmt.check(tmp_path / "a.pt").cure, tmp_path / "a.pt")
    assert loaded.__name__ == old.rpartition(".")[2]


@pytest.mark.parametrize("release", ["2.1", "2.13", "2.14", "2.16"])
@pytest.mark.parametrize("value", [collections.defaultdict(list, a=[1]), collections.deque([1])])
def test_what_no_line_can_allow(torch, cli, value, release):
    torch.save({"w": torch.ones(2), "value": value}, "a.pt")
    problems = ptfmt.check("a.pt", torch_version=release).problems
    cures = {problem.cure for problem in problems if not problem.cured_by_code}
    assert cures
    for cure in cures:
        cli(*re.search("`ptfmt (.*)`", cure)[1].split(), "a.pt", "b.pt", "--force")
        assert torch.load("b.pt", weights_only=True)["w"].tolist() == [1, 1]
