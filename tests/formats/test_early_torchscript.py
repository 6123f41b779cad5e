"""TorchScript as torch wrote it up to 1.2."""

import json
import zipfile

import numpy as np
import pytest

import ptfmt
from tests.support.archives import zipped
from tests.support.arrays import same
from tests.support.pickles import built, call, dumps, name, new, storage_id

from .samples import FILES, archive, names

HOOKS = call("collections.OrderedDict")


def test_ids_of_six_items():
    with zipfile.ZipFile(FILES / "script_six.pt") as records:
        weight = np.frombuffer(records.read("archive/data/0"), np.float32).reshape(2, 3)
    assert names(FILES / "script_six.pt") == ["weight", "bias"]
    assert same(ptfmt.load(FILES / "script_six.pt").weight, weight)


def test_a_scale_and_a_zero_point_as_two_arguments():
    q = ptfmt.load(FILES / "qtensor_eight.pt")["q"]
    assert (q.dequantize().tolist(), q.scale) == ([1, 1], 0.5)


def test_a_list_of_axes():
    parameters = (name("torch.per_channel_affine"), [0.5, 2.0], [0, 1], [0])
    storage = storage_id("0", 2, kind="torch.QInt8Storage")
    q = call("torch._utils._rebuild_qtensor", storage, 0, (2,), (1,), parameters, False, HOOKS)
    assert ptfmt.load(archive(q, b"\2\3")).dequantize().tolist() == [1, 4]


def described(module, attributes, **spec):
    spec = {"dims": ["2"], "strides": ["1"], "data": {"key": "tensors/0"}, **spec}
    model = json.dumps({"mainModule": module, "tensors": [{"dataType": "UINT8", **spec}]})
    records = {"version": b"1\n", "model.json": model, "tensors/0": b"\3\5"}
    records["attributes.pkl"] = dumps(attributes)
    return zipped({f"m/{path}": data for path, data in records.items()})


def test_objects_for_tensors_and_lists():
    module = {"attributes": [{"name": "w", "id": "0"}, {"name": "sizes", "id": "1"}]}
    attributes = [built(new("__main__.TensorID"), 0), built(new("__main__.IntList"), [1, 2])]
    tree = ptfmt.load(described(module, attributes), weights_only=True)
    assert (list(tree), tree["w"].tolist(), tree["sizes"]) == (["w", "sizes"], [3, 5], [1, 2])


def test_a_module_with_a_state_of_its_own():
    module = {"attributes": [{"name": "w", "id": "-1"}], "getStateAttributeId": "0"}
    state = (call("torch.jit._pickle.build_tensor_from_id", 0), 7)
    assert names(described(module, [state])) == ["state.0"]


def test_the_state_dict(tmp_path):
    entries = [{"name": "mean", "isBuffer": True}, {"name": "w"}]
    module = {"submodules": [{"name": "bn", "parameters": entries}]}
    with pytest.warns(UserWarning, match="program"):
        ptfmt.convert(described(module, []), tmp_path / "a.pt", state_dict=True)
    found = ptfmt.load(tmp_path / "a.pt")
    assert (list(found), list(found._metadata)) == (["bn.w", "bn.mean"], ["", "bn"])


def test_a_quantized_tensor_in_the_json():
    module = {"parameters": [{"name": "w", "tensorId": "0"}]}
    data = described(module, [], isQuantized=True, scale=0.5, zeroPoint="1")
    assert ptfmt.load(data)["w"].dequantize().tolist() == [1, 2]
