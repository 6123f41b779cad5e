"""Opening and saving loses nothing, and bad files are refused by name."""

import hashlib
import json
import pickle
import sys
from collections import OrderedDict

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import ramp, same_bits
from tests.support.cases import CASES, ROOT, case, case_id, cases
from tests.support.processes import run_python
from tests.support.saving import saved, saved_again, torch_saved
from tests.support.tensors import described

TIERS = ("sparse", "quantized", "nested", "meta", "marks")
BY_TORCH = [
    path
    for path in (*cases(*TIERS, "objects"), case("dense/optimizer_adam"))
    if described(path)["origin"] == "default"
    if not path.stem.startswith("numpy")  # pickled arrays are saved again as tensors
]
EXAMPLE = ROOT / "examples" / "edit_in_stream.py"


@pytest.mark.parametrize("path", BY_TORCH, ids=case_id)
def test_saving_again_gives_the_same_bytes(path):
    assert saved_again(path) == path.read_bytes()


@pytest.mark.parametrize("path", cases(*TIERS, validity="invalid"), ids=case_id)
def test_bad_files_name_the_tensor(path):
    with pytest.raises(ptfmt.Error) as loading:
        ptfmt.load(path)
    with pytest.raises(ptfmt.Error) as using, ptfmt.open(path) as ck:
        ck["x"].to_dense() if path.parent.name == "sparse" else ck["x"].unbind()
    assert loading.value.tensor == using.value.tensor == "x"
    assert loading.value.cause == using.value.cause


def test_one_storage_with_two_dtypes_names_the_tensor():
    with pytest.raises(ptfmt.CorruptError, match=r"tensor '\w+'.*float32.*int32"):
        ptfmt.load(CASES / "invalid" / "dtypes" / "key_with_two_dtypes.pt")


def test_opening_reads_no_indices_but_verify_does():
    path = CASES / "invalid" / "sparse" / "csr_rows_decrease.pt"
    with ptfmt.open(path) as ck:
        assert ck["x"].shape == (3, 3)
    assert [problem.tensor for problem in ptfmt.verify(path).problems] == ["x"]


def test_the_tree_is_made_of_ordinary_values():
    with ptfmt.open(case("dense/state_dict_sequential")) as ck:
        assert type(ck.tree) is OrderedDict
        assert {type(key) for key in (*ck.tree, *ck.tree._metadata)} == {str}


@pytest.mark.parametrize("name", ["sparse/bsr", "quantized/quint4x2", "nested/jagged_cached"])
def test_a_lazy_tensor_can_be_pickled(name):
    with ptfmt.open(case(name), shared=True) as ck:
        twin = pickle.loads(pickle.dumps(ck["x"]))
        for label, part in ck["x"]._parts().items():
            assert same_bits(getattr(twin, label).numpy(), part.numpy())


@pytest.mark.torch
def test_an_edit_equals_the_same_edit_in_torch(torch):
    def everything():
        dense = torch.from_numpy(ramp(2, 4))
        rows = [dense[0], dense[1, :2]]
        return {
            "old": dense.to_sparse_csr(),
            "dropped": dense.clone(),
            "replaced": dense.clone(),
            "quantized": torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
            "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
            "strided": torch.nested.nested_tensor(rows),
            "meta": dense.to("meta"),
            "views": [dense, dense.t()],
        }

    def edit(tree, replacement):
        tree["new"], tree["replaced"] = tree.pop("old"), replacement
        del tree["dropped"]
        return tree

    with ptfmt.open(torch_saved(torch, everything())) as ck:
        ours = saved(edit(ck.tree, ramp(3)), whole_storages=True)
    assert ours == torch_saved(torch, edit(everything(), torch.from_numpy(ramp(3))))


@pytest.mark.torch
def test_torchscript_and_legacy_files_hold_these_kinds_too(torch, tmp_path):
    dense = torch.from_numpy(ramp(2, 3))
    vectors = torch.tensor([0.5, 0.25]), torch.tensor([1.0, 2.0])
    module = torch.nn.Identity()
    tensors = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "whole": torch.quantize_per_tensor(dense, 0.5, 3, torch.qint8),
        "channels": torch.quantize_per_channel(dense, *vectors, 0, torch.quint8),
    }
    vars(module).update(tensors)
    torch.jit.script(module).save(tmp_path / "script.pt")
    torch.save(tensors, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    for name in ("script.pt", "legacy.pt"):
        with ptfmt.open(tmp_path / name) as ck:
            found = [ck["coo"].to_dense(), ck["csr"].to_dense()]
            found += ck["whole"].dequantize(), ck["channels"].dequantize()
        assert all(same_bits(array, dense.numpy()) for array in found)


def test_the_example_edits(tmp_path):
    ptfmt.save({"model": {"a": ramp(1), "b": ramp(2), "c": ramp(3)}, "step": 7}, tmp_path / "in.pt")
    np.save(tmp_path / "c.npy", ramp(4))
    edits = ["--rename", "a", "z", "--drop", "b", "--replace", "c", "c.npy"]
    run_python(EXAMPLE, "in.pt", "out.pt", "--under", "model", *edits, cwd=tmp_path)
    expected = {"model": {"z": ramp(1), "c": ramp(4)}, "step": 7}
    assert (tmp_path / "out.pt").read_bytes() == saved(expected, name="out")


# The child's own peak: ru_maxrss would start from that of the process that forked it.
MEASURED = """
import re, runpy, sys
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_edit_streams_tensors_larger_than_its_memory(tmp_path):
    large = np.broadcast_to(ramp(1024), (80 * 1024, 1024))  # 320 MiB once saved
    ptfmt.save({"old": ramp(2), "large": ptfmt.JaggedTensor(large, [0, 5])}, tmp_path / "big.pt")
    arguments = [EXAMPLE, "big.pt", "big.pt", "--rename", "old", "new"]
    peak_kib = run_python("-c", MEASURED, *arguments, cwd=tmp_path)
    assert int(peak_kib) < 256 * 1024
    assert ptfmt.verify(tmp_path / "big.pt").verified == ["new", "large"]
    (tmp_path / "big.pt").unlink()


@pytest.mark.corpus
@pytest.mark.parametrize("release", ["2.9.1", "2.13.0", "2.16.0"])
def test_each_releases_files_save_again_the_same(corpus, release):
    folder = corpus / "releases" / release
    others = {"legacy.pt", "torchscript.pt", "skeleton.pt"}
    paths = [path for path in folder.glob("*.pt") if path.name not in others]
    assert len(paths) >= 20
    assert [path.name for path in paths if saved_again(path) != path.read_bytes()] == []


@pytest.mark.corpus
def test_each_releases_spelling_of_each_kind(corpus):
    checked = 0
    for path in sorted((corpus / "releases").glob("*/*.pt")):
        if path.name.startswith(("sparse", "quant", "njt", "nested")):
            expected = json.loads(path.with_name("expected.json").read_text())[path.name]
            tree = ptfmt.load(path, weights_only=True)
            for name, facts in expected.items():
                array = component(tree, name)
                assert list(array.shape) == facts["shape"], (path, name)
                assert hashlib.sha256(array.tobytes()).hexdigest() == facts["sha256"], (path, name)
                checked += 1
    assert checked > 80


def component(tree, name):
    key, _, label = name.partition(".")
    tensor = tree[key]
    if isinstance(tensor, ptfmt.QuantizedTensor):
        return (
            getattr(tensor, label[:-1]) if label in ("scales", "zero_points") else tensor.int_repr()
        )
    return (
        tensor.buffer if (tensor.layout, label) == ("strided", "values") else getattr(tensor, label)
    )


@pytest.mark.corpus
def test_each_releases_spelling_of_marks(corpus):
    def marks(path):
        with ptfmt.open(path) as ck:
            return {name: tensor.marks for name, tensor in ck.items()}

    for release in ("2.1.2", "2.6.0", "2.9.1", "2.13.0", "2.16.0"):
        folder = corpus / "releases" / release
        bounds = (None, None) if release == "2.1.2" else (2, 16)
        assert marks(folder / "mark_dynamic.pt") == {
            "plain": {0: ("dynamic", None, None)},
            "bounded": {0: ("dynamic", *bounds)},
        }
        assert marks(folder / "mark_other.pt") == {
            "maybe": {0: ("maybe_dynamic", None, None)},
            "static": {1: ("static", None, None)},
        }
        if release != "2.1.2":
            assert marks(folder / "njt.pt") == {"nt": {1: ("maybe_dynamic", None, None)}}
