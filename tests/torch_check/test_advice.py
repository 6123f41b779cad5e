"""The advice in messages works: each test does what a message says."""

import collections
import gzip
import io
import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.archives import unzip, unzipped, with_pickle, zipped
from tests.support.arrays import ramp, same
from tests.support.pickles import call, dense, dumps, name, record, storage_id

FIXTURES = Path(__file__).parents[1] / "support" / "fixtures"
W = dense(storage_id("0", 3), (3,), (1,))


def archive(value, method=0):
    records = {"m/data.pkl": dumps(value), "m/version": b"3\n", "m/data/0": ramp(3).tobytes()}
    return zipped(records, method)


def holding(value, protocol=2):
    """A checkpoint with `value` as Python's own pickler writes it."""
    return with_pickle(pickle.dumps({"value": value}, protocol))


def npz():
    file = io.BytesIO()
    np.savez(file, w=ramp(3))
    return file.getvalue()


CLEAN = archive({"w": W})
MODULE = record("net.Net", _parameters={"w": W}, _buffers={}, _modules={})
REFUSED = {
    "a long integer": holding(1 << 2039),
    "a long negative integer": holding(-(1 << 2039) - 1),
    "an integer past the limit": holding(1 << 9000),
    "a long integer as text": holding(1 << 2039, 0),
    "a long integer as a key": holding({1 << 2039: 1, "a": 2}),
    "the longest integer that torch takes, as text": holding((1 << 2039) - 1, 0),
    "protocol 0": holding([1.5, "a"], 0),
    "protocol 4": holding([b"a", {1}], 4),
    "a frozenset of protocol 4": holding(frozenset([1]), 4),
    "a foreign object of protocol 4": holding(collections.deque([1]), 4),
    "a blocked module": archive({"w": W, "f": name("os.getcwd")}),
    "a global that is never advised": archive({"w": W, "f": name("builtins.eval")}),
    "what dill writes": archive({"w": W, "r": call("dill._dill._eval_repr", "range(0, 2)")}),
    "a list subclass": holding(collections.deque([1])),
    "bzip2 records": archive({"w": W}, 12),
    "gzip": gzip.compress(CLEAN),
    "a gzipped module": gzip.compress(archive(MODULE)),
    "a zip in a zip": zipped({"a.pt": CLEAN}),
    "npz": npz(),
    "a pickle of arrays": pickle.dumps({"w": ramp(3)}),
    "a pickle of a foreign object": pickle.dumps({"w": ramp(3), "q": collections.deque([1])}),
    "TorchScript": (FIXTURES / "script.pt").read_bytes(),
    "a package": (FIXTURES.parents[1] / "formats" / "reported" / "package.pt").read_bytes(),
    "a zip that is cut short": (FIXTURES / "model.pt").read_bytes()[:-30],
    "a stream that is cut short": (FIXTURES / "legacy.pt").read_bytes()[:-4],
}


def follow(cli, advice, source):
    """Run the command that `advice` names, from `source` to out.pt."""
    (command,) = re.findall(r"`ptfmt ((?:repack|convert)[^`]*)`", advice)
    verb, *flags = shlex.split(command)
    if "with --salvage" in advice and not ptfmt.verify(source).ok:
        flags.append("--salvage")
    result = cli(verb, source, "out.pt", "--force", *flags, status=None)
    assert result.status == 0 or (result.status == 1 and "lost" in result.out), (advice, result)


def cures_in_words(source):
    problems = ptfmt.check(source).problems
    return {problem.cure for problem in problems if not problem.cured_by_code}


@pytest.mark.parametrize("case", REFUSED)
def test_each_cure_gives_a_file_that_torch_takes(cli, case):
    Path("a.pt").write_bytes(REFUSED[case])
    cures = cures_in_words("a.pt")
    assert cures
    for cure in cures:
        follow(cli, cure, "a.pt")
        assert ptfmt.check("out.pt").ok, cure


def test_a_folder(cli):
    unzip(unzipped(archive(MODULE)), Path("run"))
    (cure,) = cures_in_words("run")
    follow(cli, cure, "run")
    assert ptfmt.check("out.pt").ok


def refusal(f):
    with pytest.raises(ptfmt.Error) as caught:
        ptfmt.load(f)
    return caught.value.cause


def test_salvaging_a_download(cli):
    ptfmt.save({"w": ramp(3), "big": ramp(1000)}, "whole.pt")
    Path("a.pt").write_bytes(Path("whole.pt").read_bytes()[:-2000])
    follow(cli, refusal("a.pt"), "a.pt")
    assert same(ptfmt.load("out.pt")["w"], ramp(3))


def test_choosing_among_checkpoints(cli):
    Path("runs.zip").write_bytes(zipped({"a/best.pt": CLEAN, "a/last.pt": CLEAN}))
    example = re.search(r"as in '(.*)'", refusal("runs.zip"))[1]
    assert same(ptfmt.load(example)["w"], ramp(3))


def test_opening_one_shard_without_its_index(cli):
    unzip({f"model-0000{n}-of-00002.bin": CLEAN for n in (1, 2)}, Path("run"))
    shard = re.search(r"'(model[^']*)'", refusal("run"))[1]
    assert same(ptfmt.load(f"run/{shard}")["w"], ramp(3))


def test_removing_stray_bytes(cli):
    ptfmt.save({"w": ramp(3)}, "whole.pt")
    data = b"Saving...\n" + Path("whole.pt").read_bytes()
    marker = re.search(r"remove all that precedes '(.*)'", refusal(data))[1].encode()
    assert same(ptfmt.load(data[data.index(marker) :])["w"], ramp(3))


def test_opening_the_folder_of_a_lone_pickle(cli):
    unzip(unzipped(CLEAN), Path("run"))
    assert "open the whole folder" in refusal(Path("run/m/data.pkl").read_bytes())
    assert same(ptfmt.load("run/m")["w"], ramp(3))


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors"])
def test_an_unfinished_skeleton_is_called_one(cli, name):
    ptfmt.create({"w": ptfmt.empty(3, "float32")}, name)
    assert "ptfmt finalize" in cli("check", name, status=1).out
