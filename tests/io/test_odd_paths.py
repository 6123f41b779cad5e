"""Names that are valid, but look like something else."""

import os
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.archives import tarred, zipped
from tests.support.model import ARRAYS, CLEAN, check
from tests.support.saving import saved

PAIR = {"w": np.ones(3), "v": np.zeros(3)}


@pytest.mark.parametrize("name", ["a b", "50%", "a%20b", "é#1", "a+b"])
def test_a_file_url_is_decoded(tmp_path, name):
    path = tmp_path / name / "model.pt"
    path.parent.mkdir()
    ptfmt.save(ARRAYS, path.as_uri(), name="model")
    assert path.read_bytes() == CLEAN
    check(path.as_uri())
    check(path.as_uri().replace("file://", "file://localhost"))
    path.with_name("runs.zip").write_bytes(zipped({"a.pt": CLEAN}))
    check("zip://a.pt::" + path.with_name("runs.zip").as_uri())


def test_a_file_url_is_decoded_whatever_is_on_the_disk(tmp_path):
    for name in ("a%20b", "a b"):
        (tmp_path / name).mkdir()
    ptfmt.save(PAIR, tmp_path / "a%20b" / "model.pt")
    ptfmt.save(ARRAYS, f"file://{tmp_path}/a%20b/model.pt")
    assert (tmp_path / "a b" / "model.pt").read_bytes() == CLEAN
    check(tmp_path / "a%20b" / "model.pt", PAIR)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_tilde_is_the_home_folder(kind, tmp_path, monkeypatch, cli):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    ptfmt.save(PAIR, kind("~/saved.pt"))
    with ptfmt.Writer(kind("~/written.pt")) as writer:
        for name, array in PAIR.items():
            writer[name] = array
    ptfmt.convert(kind("~/saved.pt"), kind("~/out/m.safetensors"), max_shard_size=24)
    ptfmt.create({name: ptfmt.empty(3, "float64") for name in PAIR}, kind("~/filled.pt"))
    with ptfmt.open(kind("~/filled.pt"), "r+") as skeleton:
        for name, array in PAIR.items():
            skeleton[name] = array
    ptfmt.finalize(kind("~/filled.pt"))
    cli("repack", "~/saved.pt", "~/repacked.pt")
    cli("repack", "~/saved.pt", "~/repacked.pt", status=3)
    cli("skeleton", "--like", "~/saved.pt", "~/like.pt", "--layout=~/layout.json")
    for name in ("saved.pt", "written.pt", "out", "filled.pt", "repacked.pt"):
        check(kind(f"~/{name}"), PAIR)
        check(home / name, PAIR)
    assert (home / "layout.json").exists() and not (tmp_path / "~").exists()


@pytest.mark.parametrize(("kind", "pack"), [("zip", zipped), ("tar", tarred)])
@pytest.mark.parametrize("member", ["b.pt", "folder/a.pt"])
def test_a_member_that_a_chain_lacks(tmp_path, kind, pack, member):
    path = tmp_path / f"runs.{kind}"
    path.write_bytes(pack({"a.pt": CLEAN, "notes": b"not a checkpoint"}))
    with pytest.raises(ptfmt.NotACheckpointError, match=r"only 'a\.pt'"):
        ptfmt.load(f"{kind}://{member}::{path}")
    for there in f"{kind}://notes::{path}", path / member:
        with pytest.raises(ptfmt.NotACheckpointError):
            ptfmt.load(there)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
@pytest.mark.parametrize("stem", ["run::1", "12:30", "a?b", "a b", "[1]"])
def test_odd_shard_names_load(tmp_path, stem):
    files = ptfmt.convert(saved(PAIR), tmp_path / f"{stem}.safetensors", max_shard_size=24).files
    check(files[-1], PAIR)
    check(tmp_path, PAIR)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
@pytest.mark.parametrize("stem", ["a:b", "a\\b"])
def test_shard_names_that_no_index_may_hold_are_not_written(tmp_path, stem):
    with pytest.raises(ptfmt.UnsupportedError, match="no index may name"):
        ptfmt.convert(saved(PAIR), tmp_path / f"{stem}.safetensors", max_shard_size=24)
    assert os.listdir(tmp_path) == []
