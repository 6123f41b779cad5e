"""Real gloo ranks that write one file between them."""

import json
import re
import signal
from pathlib import Path

import pytest

from tests.support.cases import ROOT
from tests.support.processes import forks, run_python
from tests.support.saving import torch_saved

pytestmark = [pytest.mark.torch, forks]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def report(torch, folder):
    output = run_python(Path(__file__).with_name("ranks.py"), cwd=folder)
    return json.loads(output.splitlines()[-1])


def test_a_killed_rank_leaves_only_what_it_had_not_flushed(report):
    assert report["first"] == [0, 0, -signal.SIGKILL, 0]
    assert report["unfinished"] is not None
    # It may have died while it overwrote these two. Of the rest, others have its part.
    assert [name for name in report["missing"] if name not in ("replicated", "scalar")] == [
        "tiles",
        "twice",
        "over tensor parallel",
        "uneven over tensor parallel",
        "several runs",
    ]


def test_the_resumed_file_is_what_torch_saves_of_the_whole(torch, report, folder):
    assert report["second"] == [0] * 4
    expected = torch.load(folder / "expected.pt")
    loaded = torch.load(folder / "archive.pt", weights_only=True)
    assert [name for name in expected if not torch.equal(loaded[name], expected[name])] == []
    assert (folder / "archive.pt").read_bytes() == torch_saved(torch, expected)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("partial", "'even'.*partial.*redistribute"),
        ("misshapen", r"'even'.*\(1, 3\).*\(2, 3\)"),
        ("shape", r"'uneven'.*\(7, 3\).*\(8, 3\)"),
        ("dtype", "'even'.*not 'float32'"),
        ("save", "'even'.*full_tensor.*ptfmt.create"),
    ],
)
def test_refusals(report, case, words):
    assert re.search(words, report[case])


def test_the_fsdp_example(tmp_path):
    output = run_python(ROOT / "examples" / "fsdp_single_file.py", cwd=tmp_path)
    assert output.splitlines()[-2:] == ["still tied: True", "equal to the gathered model: True"]
