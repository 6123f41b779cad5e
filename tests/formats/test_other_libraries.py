"""Files that numpy, dill, joblib and vendors' forks of torch have a hand in."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import ramp, same
from tests.support.pickles import call, storage_id

from .samples import FILES, MODEL, archive

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_an_npu_tensor():
    with ptfmt.open(FILES / "npu.pt") as checkpoint:
        assert (list(checkpoint), checkpoint["w"].shape) == (["w", "b"], (2, 3))


def test_a_tensor_of_an_unknown_function_is_remarked_on(cli):
    w = call("vendor._rebuild", storage_id("0", 3), 0, (3,), (1,))
    Path("a.pt").write_bytes(archive({"w": w}, ramp(3).tobytes()))
    assert "'w.0'" in cli("ls", "a.pt").err


def test_dill():
    tree = ptfmt.load(FILES / "dill_numpy.pt")
    assert same(tree["mean"], np.arange(3.0))
    assert (tree["set"], tree["range"]) == ({1}, range(2))


def test_other_text_for_dill_to_evaluate_stays_inert():
    data = archive(call("dill._dill._eval_repr", "range(0, len('a'))"), b"")
    assert ptfmt.load(data).args == ("range(0, len('a'))",)
    with pytest.raises(ptfmt.UnsupportedError, match="_eval_repr"):
        ptfmt.load(data, weights_only=True)


@pytest.mark.needs("dill")
@pytest.mark.parametrize("protocol", [2, 4])
def test_what_dill_writes(protocol):
    import dill

    values = [{1}, frozenset([2]), slice(1, 2), range(1, 9, 2), ..., bytearray(b"a"), 1j, b""]
    array = np.asfortranarray(ramp(6).reshape(2, 3))
    found, found_array = ptfmt.load(dill.dumps([values, array], protocol))
    assert found == values
    assert same(found_array, array)


@pytest.mark.parametrize("name", ["joblib_array.pkl", "joblib_zlib.pkl"])
def test_joblib_is_named(name):
    with pytest.raises(ptfmt.NotACheckpointError, match=r"joblib\.load"):
        ptfmt.open(FILES / name)


@pytest.mark.needs("joblib")
@pytest.mark.parametrize("compress", [0, 1, 9, "gzip", "bz2", "xz"])
def test_what_joblib_writes(compress):
    import joblib

    file = io.BytesIO()
    joblib.dump({"w": np.full(9, ord("."), np.uint8)}, file, compress=compress)
    with pytest.raises(ptfmt.NotACheckpointError, match=r"joblib\.load"):
        ptfmt.open(file.getvalue())


def listed(result):
    return [row[0] for row in result.rows]


def test_numpy_weights_are_shown(cli):
    assert listed(cli("ls", FILES / "numpy_weights.pkl")) == [f"model.{key}" for key in MODEL]
    summary = cli("info", FILES / "numpy_weights.pkl", "--json").json
    assert (summary["kinds"], summary["parameters"]) == ({"numpy": 7}, 17)


def test_numpy_arrays_are_shown_among_tensors(cli):
    value = {"mean": ramp(2), "labels": np.array(["a"])}
    Path("a.pkl").write_bytes(pickle.dumps(value | {"again": value["mean"]}))
    entries = cli("ls", "a.pkl", "--json").json
    assert [(e["name"], e["tied_to"]) for e in entries] == [("mean", None), ("again", "mean")]
