"""Names that are valid, but look like something else."""

import os

import numpy as np
import pytest

import ptfmt
from tests.support.archives import zipped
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
