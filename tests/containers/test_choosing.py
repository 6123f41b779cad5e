"""Where there are several checkpoints, none is picked for the caller."""

import gzip
import re

import numpy as np
import pytest

import ptfmt
from tests.support.archives import put, tarred, unzip, unzipped, zipped
from tests.support.model import CLEAN, check, renamed, sharded
from tests.support.saving import saved

OTHER = saved({"w": np.ones(2)}, name="other")
SEVERAL = {
    "files": ({"a.pt": CLEAN, "b.pth": OTHER, "notes.txt": b"hi"}, "a.pt", "b.pth"),
    "no suffixes": ({"a": CLEAN, "b": OTHER}, "a", "b"),
    "at two depths": ({"old/a.pt": CLEAN, "b.pt": OTHER}, "old/a.pt", "b.pt"),
    "one compressed": ({"a.pt.gz": gzip.compress(CLEAN), "b.pt": OTHER}, "a.pt.gz", "b.pt"),
    "one a bad download": ({"a.pt": CLEAN, "b.pt": b""}, "a.pt", "b.pt"),
    "two top folders": ({**unzipped(CLEAN), **unzipped(OTHER)}, "model", "other"),
    "a folder and a file": ({**renamed("x/".__add__), "b.pt": OTHER}, "x/model", "b.pt"),
    "two indexes": (
        {**sharded(), **sharded(".bin")},
        "model.safetensors.index.json",
        "model.bin.index.json",
    ),
    "an index and a file": ({**sharded(), "b.pt": OTHER}, "model.safetensors.index.json", "b.pt"),
}


@pytest.mark.parametrize("form", ["folder", "zip"])
@pytest.mark.parametrize("case", SEVERAL)
def test_they_are_listed_and_one_can_be_chosen(case, form, tmp_path):
    members, wanted, other = SEVERAL[case]
    path = unzip(members, tmp_path) if form == "folder" else put(tmp_path, zipped(members), "x.zip")
    with pytest.raises(ptfmt.NotACheckpointError) as caught:
        ptfmt.open(path)
    first, second = sorted([wanted, other])
    assert f"holds 2 checkpoints: '{first}', '{second}'. " in str(caught.value)
    assert re.search("as in '(.*)'", str(caught.value))[1] == f"{path}/{first}"
    check(path / wanted)


def test_choosing_through_two_archives(tmp_path):
    inner = zipped({"a.pt": OTHER, "b.pt": CLEAN})
    path = put(tmp_path, gzip.compress(zipped({"d/in.zip": inner, "c.pt": OTHER})), "x.zip.gz")
    check(path / "d/in.zip/b.pt")


def test_choosing_what_is_not_there(tmp_path):
    path = put(tmp_path, zipped({"a.pt": CLEAN, "b.pt": OTHER}), "x.zip")
    with pytest.raises(ptfmt.NotACheckpointError, match=r"no 'c.pt' in it, only 'a.pt', 'b.pt'"):
        ptfmt.open(path / "c.pt")
    with pytest.raises(FileNotFoundError):
        ptfmt.open(tmp_path / "y.zip" / "a.pt")
    with pytest.raises(NotADirectoryError):
        ptfmt.open(put(tmp_path, b"hello", "notes.txt") / "a.pt")


@pytest.mark.parametrize(
    "company",
    [
        {"config.json": b"{}", "README.md": b"# A model", "tokenizer.model": b"\n\x0e\n\5<unk>"},
        {"model.pt.journal/header": OTHER, ".git/lfs/objects/ab/cd": OTHER, "._model.pt": b"\0\5"},
        {"training_args.bin": OTHER},
        {"search.index.json": b"[]", "data.bin": b"\1\2\3", "labels.pkl": b"\x80\2]."},
    ],
)
def test_what_is_no_rival(company, tmp_path):
    check(unzip({"model.pt": CLEAN, **company}, tmp_path))


def test_a_name_with_a_colon(tmp_path):
    check(put(tmp_path, tarred({"2024-05-01T12:00.pt": CLEAN}), "run.tar"))


def test_parts_of_a_distributed_checkpoint(tmp_path):
    with pytest.raises(ptfmt.NotACheckpointError, match="open its folder"):
        ptfmt.open(put(tmp_path, CLEAN + OTHER, "__0_0.distcp"))
    with pytest.raises(ptfmt.CorruptError, match=r"but not its '\.metadata'"):
        ptfmt.open(tmp_path)


def test_nothing_to_choose(tmp_path):
    with pytest.raises(ptfmt.NotACheckpointError, match="folder holds no checkpoint"):
        ptfmt.open(tmp_path)
    with pytest.raises(ptfmt.NotACheckpointError, match=r"archive holds no .* only 'a.txt'"):
        ptfmt.open(zipped({"a.txt": b"hello"}))


@pytest.mark.corpus
def test_a_stable_baselines_model(corpus):
    path = corpus / "public" / "HumanCompatibleAI+imitation" / "model.zip"
    with pytest.raises(ptfmt.NotACheckpointError, match=r"'policy.optimizer.pth', 'policy.pth'"):
        ptfmt.open(path)
    assert ptfmt.load(path / "policy.pth")["action_net.bias"].shape == (2,)


@pytest.mark.parametrize("count", [1, 3])
def test_shards_without_their_index_are_not_taken_for_the_model(count, tmp_path):
    shards = dict(list(sharded().items())[:count])
    with pytest.raises(ptfmt.CorruptError, match=r"00001-of-00003.* no \*\.index\.json"):
        ptfmt.open(unzip(shards, tmp_path))
    assert "embed.weight" in ptfmt.load(tmp_path / next(iter(shards)))


def test_the_only_shard_needs_no_index(tmp_path):
    check(unzip({"model-00001-of-00001.bin": CLEAN}, tmp_path))


def test_a_torch_package_is_named():
    package = {"p/.data/version": b"6", "p/.data/extern_modules": b"", "p/m/m.pkl": b"\x80\2]."}
    for data in (zipped(package), zipped({"p.pt": zipped(package)})):
        with pytest.raises(ptfmt.UnsupportedError, match=r"torch\.package"):
            ptfmt.open(data)
