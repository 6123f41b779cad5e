"""`torch.export` archives."""

import io
import json

import numpy as np
import pytest

import ptfmt
from tests.support.archives import zipped
from tests.support.arrays import ramp, same
from tests.support.saving import saved

SYMBOL = "Symbol('s0', positive=True, integer=True)"
RANGES = {"s0": {"min_val": 2, "max_val": None}, "2*s0 - 1": {"min_val": 3, "max_val": 9}}


def program(*expressions):
    sizes = [{"as_int": 3}, *({"as_expr": {"expr_str": text}} for text in expressions)]
    inputs = [{"user_input": {"arg": arg}} for arg in ({"as_tensor": {"name": "x"}}, {"as_int": 1})]
    graph = {"tensor_values": {"x": {"sizes": sizes}}}
    module = {"graph": graph, "signature": {"input_specs": inputs}}
    return json.dumps({"graph_module": module, "range_constraints": RANGES})


def entry(path, sizes, strides, offset=0, **changes):
    meta = {
        "dtype": 7,
        "sizes": [{"as_int": size} for size in sizes],
        "strides": [{"as_int": step} for step in strides],
        "storage_offset": {"as_int": offset},
        "device": {"type": "cuda", "index": 1},
    }
    return {"path_name": path, "is_param": True, "use_pickle": False, "tensor_meta": meta | changes}


def foldered(weights, text=None, models=("model",)):
    records = {"archive_format": "pt2", "data/weights/w0": ramp(6).tobytes(), "data/weights/w1": ""}
    for model in models:
        records |= {
            f"models/{model}.json": text or program(),
            f"data/weights/{model}_weights_config.json": json.dumps({"config": weights}),
            f"data/constants/{model}_constants_config.json": json.dumps({"config": {}}),
        }
    return zipped({f"e/{path}": data for path, data in records.items()})


def test_weights_that_share_a_record_share_memory():
    data = foldered({"a": entry("w0", (2, 3), (3, 1)), "b": entry("w0", (2,), (3,), 1)})
    loaded = ptfmt.load(data)
    assert same(loaded["a"], ramp(2, 3))
    assert loaded["b"].tolist() == [2, 5]
    assert np.shares_memory(loaded["a"], loaded["b"])
    with ptfmt.open(data) as checkpoint:
        assert (checkpoint.format, checkpoint["a"].device) == ("pt2", "cuda:1")
        assert checkpoint["a"].is_parameter


def test_a_fake_weight_has_no_values():
    with ptfmt.open(foldered({"a": entry("w1", (2,), (1,))})) as checkpoint:
        assert checkpoint["a"].shape == (2,)
        with pytest.raises(ptfmt.NoDataError):
            checkpoint["a"].numpy()


def test_several_programs_are_named():
    with ptfmt.open(foldered({"a": entry("w0", (6,), (1,))}, models=("one", "two"))) as checkpoint:
        assert list(checkpoint) == ["one.a", "two.a"]
        assert checkpoint.details["dynamic_dimensions"] == {"one.x": {}, "two.x": {}}


@pytest.mark.parametrize(
    "bad",
    [
        entry("w0", (7,), (1,)),
        entry("w0", (2,), (-1,)),
        entry("w0", (2,), (1,), dtype=99),
        entry("w0", (2,), (1,), layout=1),
        entry("w0", (2,), (1,), device={"type": "a b"}),
        entry("w0", ("2",), (1,)),
        entry("../w0", (2,), (1,)),
        [],
    ],
)
def test_a_bad_weight_is_named(bad):
    with pytest.raises(ptfmt.Error, match="tensor 'fc'"):
        ptfmt.open(foldered({"fc": bad}))


@pytest.mark.parametrize(
    "text", ["{", "[" * 100_000, "[]", '{"graph_module": {"graph": 1}}'], ids=len
)
def test_a_bad_program_is_refused(text):
    with pytest.raises(ptfmt.CorruptError, match=r"JSON|model\.json"):
        ptfmt.open(foldered({}, text))


def test_expressions_are_matched_and_never_evaluated():
    derived = f"Add(Mul(Integer(2), {SYMBOL}), Integer(-1))"
    with ptfmt.open(foldered({}, program(SYMBOL, derived, "Integer(4)", "exit(1)"))) as checkpoint:
        assert checkpoint.details["dynamic_dimensions"]["x"] == {
            1: {"symbol": "s0", "min": 2, "max": None},
            2: {"symbol": "2*s0 - 1", "min": 3, "max": 9},
            4: {"symbol": "exit(1)", "min": None, "max": None},
        }


def test_a_flat_archive_and_marks_that_do_not_count():
    marked = ptfmt.tensor(ramp(3), attrs={"_dynamo_dynamic_indices": {0}})
    records = {
        "serialized_exported_program.json": program(),
        "serialized_state_dict.pt": saved({"fc.weight": ramp(2)}),
        "serialized_constants.pt": saved({"table": ramp(4)}),
        "serialized_example_inputs.pt": saved(((marked,), {"mask": ramp(1)})),
        "version": "8.2",
    }
    with ptfmt.open(zipped(records)) as checkpoint:
        assert {key: tensor.size for key, tensor in checkpoint.items()} == {
            "fc.weight": 2,
            "table": 4,
            "sample_inputs.args.0": 3,
            "sample_inputs.kwargs.mask": 1,
        }
        assert checkpoint.details["dynamic_dimensions"] == {"x": {}}


def test_torch_2_8_had_folders_of_nested_checkpoints():
    records = {
        "e/archive_format": "pt2",
        "e/models/model.json": program(),
        "e/data/weights/model.pt": saved({"w": ramp(2)}),
        "e/data/constants/model.pt": saved({"w": ramp(3)}),
        "e/data/sample_inputs/model.pt": b"",
    }
    found = {key: array.size for key, array in ptfmt.load(zipped(records)).items()}
    assert found == {"w": 2, "w#2": 3}


def test_torch_2_1_renamed_the_modules():
    stack = "L__self___fc:(L['self'].fc,a.B);sub0_0_1:(getattr(L['self'].blocks[0], '1'),a.B)"
    graph = {"tensor_values": {}, "nodes": [{"metadata": {"nn_module_stack": stack}}]}
    module = {"graph": graph, "signature": {"user_inputs": []}}
    names = ["L__self___fc.bias", "sub0_0_1.weight", "L__self___scale"]
    records = {
        "serialized_exported_program.json": json.dumps(
            {"graph_module": module, "schema_version": 1}
        ),
        "serialized_state_dict.json": saved({key: ramp(1) for key in names}),
    }
    assert list(ptfmt.load(zipped(records))) == ["fc.bias", "blocks.0.1.weight", "L__self___scale"]


@pytest.mark.torch
def test_what_torch_exports(torch):
    dtypes = [torch.bfloat16, torch.uint16, torch.bool, torch.complex64, torch.float8_e5m2]

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
            self.b.weight = self.a.weight
            self.register_buffer("scale", torch.rand(3, 3).t(), persistent=False)
            for number, dtype in enumerate(dtypes):
                self.register_buffer(f"kind{number}", torch.arange(3.0).to(dtype))

        def forward(self, x, *, y):
            return self.b(self.a(x)) @ self.scale, y * 2

    x, y, file = torch.rand(4, 3), torch.rand(9, 5), io.BytesIO()
    batch = torch.export.Dim("batch", min=2, max=64)
    shapes = {"x": {0: batch}, "y": {0: 2 * batch + 1, 1: torch.export.Dim("free", min=3)}}
    exported = torch.export.export(Net(), (x,), {"y": y}, dynamic_shapes=shapes)
    torch.export.save(exported, file)
    expected = exported.state_dict | exported.constants
    expected |= {"sample_inputs.args.0": x, "sample_inputs.kwargs.y": y}
    with ptfmt.open(file.getvalue()) as checkpoint:
        assert set(checkpoint) == set(expected)
        for key, value in expected.items():
            assert f"torch.{checkpoint[key].torch_dtype}" == str(value.dtype)
            assert checkpoint[key].numpy().tolist() == value.tolist()
        assert checkpoint["a.weight"].storage is checkpoint["b.weight"].storage
        dynamic = checkpoint.details["dynamic_dimensions"]
    found = {
        (key, axis): (d["min"], d["max"]) for key in dynamic for axis, d in dynamic[key].items()
    }
    assert found == {("x", 0): (2, 64), ("y", 0): (5, 129), ("y", 1): (3, None)}


@pytest.mark.torch
def test_a_size_made_of_several_others_has_its_range(torch):
    class Joined(torch.nn.Module):
        def forward(self, x, y, square, total, product, mixed, squared, halved):
            both = torch.cat([x, y])
            return (
                both + total,
                torch.outer(x, y).flatten() + product,
                torch.cat([torch.outer(both, x).flatten(), y, y])[1:] + mixed,
                (square @ square).flatten() + squared,
                x[::2] + halved,
            )

    inputs = tuple(map(torch.ones, (6, 4, (5, 5), 10, 24, 67, 25, 3)))
    shapes = [dict.fromkeys(range(t.ndim), torch.export.Dim.AUTO) for t in inputs]
    exported, file = torch.export.export(Joined(), inputs, dynamic_shapes=shapes), io.BytesIO()
    torch.export.save(exported, file)
    with ptfmt.open(file.getvalue()) as checkpoint:
        found = checkpoint.details["dynamic_dimensions"]
    for node in exported.graph.find_nodes(op="placeholder"):
        size = node.meta["val"].shape[0].node.expr
        axis = found[node.name][0]
        assert (axis["symbol"], axis["min"]) == (str(size), exported.range_constraints[size].lower)
