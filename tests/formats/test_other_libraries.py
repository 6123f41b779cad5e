"""Files that other libraries, and vendors' forks of torch, have a hand in."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import ramp, same
from tests.support.pickles import built, call, dense, name, new, storage_id
from tests.support.saving import saved

from .samples import FILES, MODEL, archive, names

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SIX = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_an_npu_tensor():
    with ptfmt.open(FILES / "npu.pt") as checkpoint:
        assert (list(checkpoint), checkpoint["w"].shape) == (["w", "b"], (2, 3))


def test_a_tensor_of_an_unknown_function_is_remarked_on(cli):
    w = call("vendor._rebuild", storage_id("0", 3), 0, (3,), (1,))
    Path("a.pt").write_bytes(archive({"w": w}, ramp(3).tobytes()))
    assert "'w.0'" in cli("ls", "a.pt").err


def test_jax_arrays(cli):
    assert listed(cli("ls", FILES / "jax_arrays.pt")) == ["params.kernel", "labels"]
    cli("convert", FILES / "jax_arrays.pt", "a.npz")
    with np.load("a.npz") as arrays:
        assert same(arrays["params.kernel"], SIX)


@pytest.mark.needs("jax")
def test_what_jax_writes():
    """Its threads would disturb the tests that fork, so it gets a process of its own."""
    dtypes = ["float32", "bfloat16", "int8", "bool"]
    script = (
        "import jax.numpy, pickle, sys; "
        f"arrays = [jax.numpy.arange(6).reshape(2, 3).astype(dtype) for dtype in {dtypes}]; "
        "sys.stdout.buffer.write(pickle.dumps(arrays))"
    )
    data = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    for array, dtype in zip(ptfmt.load(data), dtypes, strict=True):
        assert same(array, SIX.astype(dtype))


NUMPY_STATE = (
    1,
    (2, 3),
    built(call("numpy.dtype", "f4", False, True), (3, "<", None, None, None, -1, -1, 0)),
    False,
    np.arange(6, dtype="<f4").tobytes(),
)
NUMPY_CALL = name("numpy.core.multiarray._reconstruct"), (name("numpy.ndarray"), (0,), b"b")


def test_an_early_jax_array():
    value = call("jax._src.device_array.reconstruct_device_array", *NUMPY_CALL, NUMPY_STATE, {})
    assert same(ptfmt.load(archive(value, b"")), SIX)


@pytest.mark.parametrize("target", ["b.pt", "b.safetensors"])
@pytest.mark.parametrize(
    "value",
    [
        call("vendor.rebuild", *NUMPY_CALL, NUMPY_STATE),
        call("vendor.rebuild", *NUMPY_STATE),
        built(new("vendor.Array"), NUMPY_STATE),
    ],
    ids=["as jax", "arguments", "state"],
)
def test_an_array_of_an_unknown_library_is_not_lost(value, target, cli):
    tree = {"w": dense(storage_id("0", 3), (3,), (1,)), "params": {"kernel": value}}
    Path("a.pt").write_bytes(archive(tree, ramp(3).tobytes()))
    assert "--exclude params.kernel" in cli("convert", "a.pt", target, status=3).err
    cli("convert", "a.pt", target, "--exclude", "params.kernel")
    assert list(ptfmt.load(target)) == ["w"]


def test_a_fastai_tensor(cli):
    with ptfmt.open(FILES / "fastai_tensor.pt") as checkpoint:
        assert checkpoint["mean"].subclass == "fastai.torch_core.TensorBase"
        assert checkpoint.foreign_globals == ["fastai.torch_core.TensorBase"]
    for target in ("a.safetensors", "a.pt"):
        cli("convert", FILES / "fastai_tensor.pt", target)
        assert same(ptfmt.load(target, weights_only=True)["mean"], SIX)


def test_a_consolidated_tensordict(cli):
    path = FILES / "td_consolidated.pt"
    observations = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert same(ptfmt.load(path)["obs"], observations)
    cli("repack", path, "kept.pt", "--allow-global", "tensordict.*")
    for target in ("a.safetensors", "a.pt"):
        cli("convert", path, target)
    for each in (path, "kept.pt", "a.safetensors", "a.pt"):
        with ptfmt.open(each) as checkpoint:
            dtypes = {key: tensor.torch_dtype for key, tensor in checkpoint.items()}
            assert dtypes == {"obs": "float32", "next.done": "bool", "next.n": "int64"}
            assert same(checkpoint["obs"].numpy(), observations)


def test_a_tensordict_of_every_kind_of_entry():
    """tensordict 0.16 wrote it."""
    tree = ptfmt.load(FILES / "td_mixed.pt")["batch"]
    assert (tree["flag"].tolist(), tree["note"]) == ([True, False], "text")
    assert tree["a"]["b"]["codes"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert tree["a"]["z"].tolist() == [1j, 2]
    assert tree["ragged"].values.tolist() == [0, 0, 1, 2]
    assert tree["ragged"].offsets.tolist() == [0, 1, 4]


def test_a_tensordict_keeps_its_device_and_its_lock():
    layout = {"batch_size": [2], "device": "cpu", "names": ["t"], "is_locked": True}
    record = {"cls": "TensorDict", "cls_metadata": layout, "leaves": {}, "non_tensors": {}}
    blob = dense(storage_id("0", 12, kind="torch.ByteStorage"), (12,), (1,))
    value = call("tensordict._reductions._rebuild_tensordict_files_consolidated", record, blob)
    # TensorDict(source, batch_size, device, names, non_blocking, lock)
    assert ptfmt.load(archive(value, bytes(12))).args == ({}, [2], "cpu", ["t"], None, True)


def test_a_lazy_stack_or_a_tensorclass_is_never_saved_as_a_plain_tensordict(cli):
    """tensordict 0.16 wrote it. `outer.b` is of the tensorclass `Batch`."""
    path = FILES / "td_kinds.pt"
    tree = ptfmt.load(path)
    assert (tree["lazy"]["1"]["x"].tolist(), tree["outer"]["b"]["s"]) == ([1, 1], "hi")
    with ptfmt.open(path) as checkpoint:
        for part in (checkpoint.tree["lazy"], checkpoint.tree["outer"]):
            with pytest.raises(ptfmt.UnsupportedError, match=r"LazyStacked|Batch") as caught:
                saved(part, allow_globals=checkpoint.foreign_globals)
            assert "drop_foreign=True" in str(caught.value)
        assert names(saved(checkpoint.tree, drop_foreign=True)) == list(checkpoint)
    assert "--drop-foreign" in cli("repack", path, "a.pt", "--allow-global", "*", status=3).err
    cli("repack", path, "a.pt", "--drop-foreign")
    assert names("a.pt") == ["lazy.0.x", "lazy.1.x", "outer.w", "outer.b.x"]


@pytest.mark.parametrize(("start", "shape"), [(-4, [1]), (12, [1]), (0, [4]), (0, [-1])])
def test_a_tensordict_whose_tensor_is_outside_its_bytes(start, shape):
    leaves = {"w": ("torch.float32", shape, start, 12, 0)}
    record = {"cls": "TensorDict", "cls_metadata": {}, "leaves": leaves, "non_tensors": {}}
    blob = dense(storage_id("0", 12, kind="torch.ByteStorage"), (12,), (1,))
    value = call("tensordict._reductions._rebuild_tensordict_files_consolidated", record, blob)
    with pytest.raises(ptfmt.CorruptError):
        ptfmt.load(archive(value, bytes(12)))


def test_a_bitsandbytes_model(cli):
    state = ptfmt.load(FILES / "nf4.safetensors")
    with ptfmt.open(FILES / "nf4_module.pt") as checkpoint:
        assert same(checkpoint["0.weight"].numpy(), state["0.weight"])
        again = saved(checkpoint.tree, allow_globals=checkpoint.foreign_globals)
    with ptfmt.open(again) as checkpoint:
        assert same(checkpoint["0.weight.quant_state.absmax"].numpy(), state["0.weight.absmax"])
    for source in ("nf4.safetensors", "nf4_module.pt"):
        refusal = cli("convert", FILES / source, "a.pt", "--dequantize", status=2)
        assert "nothing to dequantize" in refusal.err


@pytest.mark.parametrize("file", ["nf4_module.pt", "nf4_module.pkl"])
def test_a_parameters_own_tensors_are_named_once(cli, file):
    cli("repack", FILES / file, "a.pt", "--drop-foreign")
    assert "0.weight.quant_state.absmax" in names("a.pt")
    assert sorted(names("a.pt")) == sorted(names(FILES / file))


@pytest.mark.torch
def test_a_plain_pickle_has_the_values_that_torch_takes(torch):
    """It holds the storage of a bitsandbytes weight twice, and torch ends with the second."""
    data = (FILES / "nf4_module.pkl").read_bytes()
    assert ptfmt.load(data)["0"]["weight"].shape == (256, 1)

    class Packed(torch.nn.Parameter):
        def __getstate__(self):
            return {"data": self.data, "requires_grad": False}

    data = pickle.dumps(Packed(torch.from_numpy(SIX), requires_grad=False))
    for each in (data, data.replace(SIX.tobytes(), bytes(24), 1)):
        assert ptfmt.load(each).tolist() == pickle.loads(each).tolist() == SIX.tolist()


@pytest.mark.torch
def test_torchs_streaming_format_is_named(torch):
    from torch.distributed import _serialization

    file = io.BytesIO()
    _serialization._streaming_save({"w": torch.from_numpy(SIX)}, file)
    with pytest.raises(ptfmt.UnsupportedError, match=r"streaming format.*_streaming_load") as info:
        ptfmt.verify(file.getvalue())
    assert "damaged" not in str(info.value)
    again = io.BytesIO()
    torch.save(_serialization._streaming_load(io.BytesIO(file.getvalue())), again)
    assert same(ptfmt.load(again.getvalue())["w"], SIX)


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


@pytest.mark.parametrize("file", ["joblib_array.pkl", "joblib_zlib.pkl"])
def test_joblib_is_named(file):
    with pytest.raises(ptfmt.NotACheckpointError, match=r"joblib\.load"):
        ptfmt.open(FILES / file)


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
