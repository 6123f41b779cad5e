"""Where there are several checkpoints, none is picked for the caller."""

import argparse
import gzip
import pickle
import re

import numpy as np
import pytest

import ptfmt
from tests.support.archives import put, tarred, unzip, unzipped, zipped
from tests.support.model import ARRAYS, CLEAN, check, renamed, sharded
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
    "a rank's name": (
        {"lora_rank8.pt": CLEAN, "optimized.pt": OTHER},
        "lora_rank8.pt",
        "optimized.pt",
    ),
    "an optimizer's name": ({"net.pt": CLEAN, "optimizer.pt": OTHER}, "net.pt", "optimizer.pt"),
    "a note's name": ({"a.pt": CLEAN, "._b.pt": OTHER}, "a.pt", "._b.pt"),
    "pickled arrays": ({"a.pt": CLEAN, "b.pkl": pickle.dumps([np.ones(2)])}, "a.pt", "b.pkl"),
    "one in an archive": ({"a.pt": CLEAN, "b.zip": zipped({"c": OTHER})}, "a.pt", "b.zip"),
    "two in an archive": (
        {"a.pt": CLEAN, "b.tar": tarred({"c": OTHER, "d": OTHER})},
        "a.pt",
        "b.tar",
    ),
    "behind many files": (
        {"a.pt": CLEAN, **{f"log{n}.txt": b"x" for n in range(300)}, "z": OTHER},
        "a.pt",
        "z",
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
        {".model.pt.0123456789abcdef.tmp": OTHER, ".0123456789abcdef.tmp.pt": OTHER},
        {"search.index.json": b"[]", "data.bin": b"\1\2\3", "labels.pkl": b"\x80\2]."},
        {"code.zip": zipped({"a.py": b""}), "log.gz": gzip.compress(b"text"), "latest": b"x"},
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


@pytest.mark.parametrize("count", [1, 2])
def test_some_shards_without_their_index_are_not_taken_for_the_model(count, tmp_path):
    shards = dict(list(sharded().items())[:count])
    with pytest.raises(ptfmt.CorruptError, match="missing"):
        ptfmt.open(unzip(shards, tmp_path))
    assert "embed.weight" in ptfmt.load(tmp_path / next(iter(shards)))


@pytest.mark.parametrize(
    "name", ["rank1.pt", "rank_3/model.pt", "model_rank_10.pth", "rank2.safetensors"]
)
def test_a_later_rank_alone_is_not_the_model(name, tmp_path):
    with pytest.raises(ptfmt.CorruptError, match="the others are missing"):
        ptfmt.open(unzip({name: CLEAN}, tmp_path))
    check(tmp_path / name)


@pytest.mark.parametrize("name", ["rank0.pt", "rank_00/model.pt", "lora_rank8.pt"])
def test_a_name_that_shows_no_other_rank(name, tmp_path):
    check(unzip({name: CLEAN}, tmp_path))


def test_the_only_shard_needs_no_index(tmp_path):
    check(unzip({"model-00001-of-00001.bin": CLEAN}, tmp_path))


def test_a_torch_package_is_named():
    package = {"p/.data/version": b"6", "p/.data/extern_modules": b"", "p/m/m.pkl": b"\x80\2]."}
    for data in (zipped(package), zipped({"p.pt": zipped(package)})):
        with pytest.raises(ptfmt.UnsupportedError, match=r"torch\.package"):
            ptfmt.open(data)


@pytest.mark.parametrize("size", [2**24 - 100, 2**24 + 100])
def test_a_large_pickle_is_offered_unread(size, tmp_path):
    unzip({"model.pt": CLEAN, "text.pkl": pickle.dumps("x" * size)}, tmp_path)
    if size < 2**24:
        check(tmp_path)
    else:
        with pytest.raises(ptfmt.NotACheckpointError, match=r"'model\.pt', 'text\.pkl'"):
            ptfmt.open(tmp_path)


def test_looking_into_a_pickle_neither_refuses_nor_notes_its_classes(tmp_path):
    unzip({"model.pt": CLEAN, "args.pkl": pickle.dumps(argparse.Namespace(lr=1))}, tmp_path)
    with ptfmt.open(tmp_path, weights_only=True) as ck:
        assert ck.foreign_globals == []


@pytest.mark.parametrize("form", ["folder", "zip"])
def test_a_star_names_a_set_of_files(form, tmp_path):
    members = {f"run/{name}": data for name, data in sharded().items() if "index" not in name}
    members["run/ema.pt"] = OTHER
    path = unzip(members, tmp_path) if form == "folder" else put(tmp_path, zipped(members), "x.zip")
    with pytest.raises(ptfmt.NotACheckpointError, match="holds 2 checkpoints") as caught:
        ptfmt.open(path)
    dealt = {name: ARRAYS[name] for shard in range(3) for name in list(ARRAYS)[shard::3]}
    check(path / re.search(r"'(run/model-\*[^']*)'", str(caught.value))[1], dealt)
    check(path / "r*/model-*", dealt)
    with pytest.raises(ptfmt.NotACheckpointError, match=r"there is no '.*lora\*'"):
        ptfmt.open(path / "run/lora*")


def test_a_file_with_a_star_in_its_name_is_that_file(tmp_path):
    check(put(tmp_path, zipped({"a*.pt": CLEAN, "ab.pt": OTHER}), "x.zip") / "a*.pt")


def test_accelerates_folder_is_its_model(tmp_path):
    state = dict.fromkeys(["optimizer.bin", "scheduler.bin", "random_states_0.pkl"], OTHER)
    check(unzip({"pytorch_model.bin": CLEAN, **state}, tmp_path))


def test_a_marker_rules_out_nothing_outside_its_folder(tmp_path):
    run = {"run/pytorch_model.bin": CLEAN, "run/optimizer.pt": OTHER}
    with pytest.raises(ptfmt.NotACheckpointError, match=r"'run/pytorch_model.bin', 'run2/optim"):
        ptfmt.open(unzip({**run, "run2/optimizer.pt": OTHER}, tmp_path))


STEPS = {f"step{n}/mp_rank_00_model_states.pt": data for n, data in enumerate([CLEAN, OTHER])}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_latest_as_an_editor_saves_it(encoding, tmp_path):
    check(unzip({**STEPS, "latest": "step0\r\n".encode(encoding)}, tmp_path))


def test_an_empty_latest(tmp_path):
    with pytest.raises(ptfmt.CorruptError, match="'latest' is empty"):
        ptfmt.open(unzip({**STEPS, "latest": b""}, tmp_path))
