"""TorchScript archives and `.ptl` files."""

import enum
import io
import json

import numpy as np
import pytest

import ptfmt
from tests.support.archives import unzipped, zipped
from tests.support.arrays import ramp, same
from tests.support.pickles import (
    Code,
    built,
    call,
    dense,
    dumps,
    name,
    new,
    record,
    spell,
    storage_id,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

FIRST = dense(storage_id("0", 3), (3,), (1,))


def archive(module, constants=()):
    records = {"data.pkl": dumps(module), "constants.pkl": dumps(constants), "version": b"3\n"}
    records |= {"data/0": ramp(3).tobytes(), "constants/0": (-ramp(3)).tobytes()}
    return zipped({f"m/{path}": data for path, data in records.items()})


def test_each_pickle_has_its_own_storages():
    module = record("__torch__.Net", fc=record("__torch__.Linear", weight=FIRST))
    with ptfmt.open(archive(module, (7, FIRST))) as checkpoint:
        assert (checkpoint.format, list(checkpoint)) == (
            "torchscript",
            ["fc.weight", "CONSTANTS.c1"],
        )
        assert same(checkpoint.tree.fc.weight, ramp(3))
        assert same(checkpoint["CONSTANTS.c1"], -ramp(3))
        assert checkpoint.foreign_globals == ["__torch__.Linear", "__torch__.Net"]


def test_a_module_with_a_state_of_its_own_keeps_its_constants():
    with ptfmt.open(archive(built(new("__torch__.Net"), (FIRST, 1)), (FIRST,))) as checkpoint:
        assert sorted(checkpoint) == ["CONSTANTS.c0", "state.0"]


def test_the_picklers_own_calls():
    module = ptfmt.load(
        archive(
            record(
                "__torch__.Net",
                sizes=call("torch.jit._pickle.build_intlist", [1, 2]),
                table=call("torch.jit._pickle.restore_type_tag", {"a": 1}, "Dict[str, int]"),
                mode=Code(name("__torch__.Mode") + spell("fast") + b"R"),
            )
        )
    )
    assert module.to_plain() == {"sizes": [1, 2], "table": {"a": 1}, "mode": "fast"}


def test_a_record_may_be_longer_than_its_id_says_but_not_shorter():
    tail = dense(storage_id("0", 1), (1,), (1,), 2)
    assert ptfmt.load(archive(record("__torch__.Net", w=tail))).w.tolist() == [3]
    with pytest.raises(ptfmt.CorruptError, match=r"data\.pkl.*should have 16 bytes"):
        ptfmt.load(archive(record("__torch__.Net", w=dense(storage_id("0", 4), (4,), (1,)))))


def model_json(**changes):
    def tensor(offset):
        place = {"data": {"key": "tensors/0"}, "offset": str(offset), "dataType": "FLOAT"}
        return {"dims": ["2"], "strides": ["1"], **place, **changes}

    inner = {"name": "bn", "attributes": [{"name": "mean", "id": "0"}]}
    module = {"parameters": [{"name": "w", "tensorId": "1"}], "submodules": [inner]}
    records = {
        "version": b"1\n",
        "model.json": json.dumps({"mainModule": module, "tensors": [*map(tensor, range(3))]}),
        "attributes.pkl": dumps((call("torch.jit._pickle.build_tensor_from_id", 2),)),
        "tensors/0": ramp(4).tobytes(),
    }
    return zipped({f"m/{path}": data for path, data in records.items()})


def test_model_json():
    with ptfmt.open(model_json()) as checkpoint:
        found = {key: tensor.numpy().tolist() for key, tensor in checkpoint.items()}
    assert found == {"w": [2, 3], "bn.mean": [3, 4], "CONSTANTS.c0": [1, 2]}


@pytest.mark.parametrize(
    "changes",
    [
        {"dims": ["9"]},
        {"dims": [2]},
        {"offset": "-1"},
        {"data": {"key": "x"}},
        {"isQuantized": True},
    ],
)
def test_a_bad_model_json_is_refused(changes):
    with pytest.raises((ptfmt.CorruptError, ptfmt.UnsupportedError)):
        ptfmt.load(model_json(**changes))


class Mode(enum.Enum):
    FAST = 1


@pytest.mark.torch
class TestBesideTorch:
    def test_a_scripted_module(self, torch):
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.a = self.b = torch.nn.Linear(2, 2).bfloat16()
                self.norm = torch.nn.BatchNorm1d(2)
                self.mode, self.sizes, self.root = Mode.FAST, [1, 2], 1j
                self.coo, self.csr = torch.eye(2).to_sparse(), torch.eye(3).to_sparse_csr()

            def forward(self, x):
                return self.norm(self.b(self.a(x)))

        net, file = Net(), io.BytesIO()
        torch.jit.save(torch.jit.script(net), file)
        with ptfmt.open(file.getvalue()) as checkpoint:
            assert set(checkpoint) == {*net.state_dict(), "coo", "csr"}
            for key, value in net.state_dict().items():
                assert checkpoint[key].numpy().tolist() == value.tolist()
            for key in ("coo", "csr"):
                assert same(checkpoint[key].to_dense(), getattr(net, key).to_dense().numpy())
            tree = checkpoint.tree
            assert (tree.mode.to_plain(), tree.sizes, tree.root) == (1, [1, 2], 1j)

    def test_the_weights_of_an_rnn_are_listed_once(self, torch):
        net, file = torch.nn.GRU(2, 2), io.BytesIO()
        torch.jit.save(torch.jit.script(net), file)
        with ptfmt.open(file.getvalue()) as checkpoint:
            assert list(checkpoint) == list(net.state_dict())

    def test_a_frozen_module_for_mobile(self, torch):
        net = torch.nn.Linear(3, 2).eval()
        frozen = torch.jit.freeze(torch.jit.trace(net, torch.ones(3)))
        with ptfmt.open(frozen._save_to_buffer_for_lite_interpreter()) as checkpoint:
            assert list(checkpoint) == ["CONSTANTS.c0", "CONSTANTS.c1"]
            assert same(checkpoint["CONSTANTS.c0"], net.weight.detach().numpy())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_sparse_tensor_keeps_requires_grad(requires_grad):
    indices = dense(storage_id("1", 3, kind="torch.LongStorage"), (1, 3), (3, 1))
    hooks = call("collections.OrderedDict")
    sparse = call(
        "torch._utils._rebuild_sparse_tensor", 1, (3,), requires_grad, indices, FIRST, hooks
    )
    records = unzipped(archive(record("__torch__.Net", weight=sparse)))
    records["m/data/1"] = np.array([2, 1, 0], np.int64).tobytes()
    with ptfmt.open(zipped(records)) as checkpoint:
        assert checkpoint["weight"].requires_grad is requires_grad
        assert same(checkpoint["weight"].to_dense(), ramp(3)[::-1])
