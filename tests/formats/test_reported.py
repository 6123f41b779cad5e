"""Small files like those that people report trouble with, and others of each kind.

The model in most of them is `fc = Linear(3, 2)` and `bn = BatchNorm1d(2)`.
"""

import io
import json
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.archives import zipped
from tests.support.arrays import ramp, same
from tests.support.pickles import built, call, dense, dumps, legacy, name, new, storage_id

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

FILES = Path(__file__).parent / "reported"
NORM = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
MODEL = ["fc.weight", "fc.bias", *(f"bn.{name}" for name in NORM)]
HOOKS = call("collections.OrderedDict")


def names(f):
    with ptfmt.open(f) as checkpoint:
        return list(checkpoint)


def listed(result):
    return [row[0] for row in result.rows]


def saved(value):
    file = io.BytesIO()
    ptfmt.save(value, file)
    return file.getvalue()


def archive(value, data):
    return zipped({"m/data.pkl": dumps(value), "m/version": b"3\n", "m/data/0": data})


class TestEarlyTorchScript:
    def test_ids_of_six_items(self):
        with zipfile.ZipFile(FILES / "script_six.pt") as records:
            weight = np.frombuffer(records.read("archive/data/0"), np.float32).reshape(2, 3)
        assert names(FILES / "script_six.pt") == ["weight", "bias"]
        assert same(ptfmt.load(FILES / "script_six.pt").weight, weight)

    def test_a_scale_and_a_zero_point_as_two_arguments(self):
        q = ptfmt.load(FILES / "qtensor_eight.pt")["q"]
        assert (q.dequantize().tolist(), q.scale) == ([1, 1], 0.5)

    def test_a_list_of_axes(self):
        parameters = (name("torch.per_channel_affine"), [0.5, 2.0], [0, 1], [0])
        storage = storage_id("0", 2, kind="torch.QInt8Storage")
        q = call("torch._utils._rebuild_qtensor", storage, 0, (2,), (1,), parameters, False, HOOKS)
        assert ptfmt.load(archive(q, b"\2\3")).dequantize().tolist() == [1, 4]

    @staticmethod
    def described(module, attributes, **spec):
        spec = {"dims": ["2"], "strides": ["1"], "data": {"key": "tensors/0"}, **spec}
        model = json.dumps({"mainModule": module, "tensors": [{"dataType": "UINT8", **spec}]})
        records = {"version": b"1\n", "model.json": model, "tensors/0": b"\3\5"}
        records["attributes.pkl"] = dumps(attributes)
        return zipped({f"m/{path}": data for path, data in records.items()})

    def test_objects_for_tensors_and_lists(self):
        module = {"attributes": [{"name": "w", "id": "0"}, {"name": "sizes", "id": "1"}]}
        attributes = [built(new("__main__.TensorID"), 0), built(new("__main__.IntList"), [1, 2])]
        tree = ptfmt.load(self.described(module, attributes), weights_only=True)
        assert (list(tree), tree["w"].tolist(), tree["sizes"]) == (["w", "sizes"], [3, 5], [1, 2])

    def test_a_module_with_a_state_of_its_own(self):
        module = {"attributes": [{"name": "w", "id": "-1"}], "getStateAttributeId": "0"}
        state = (call("torch.jit._pickle.build_tensor_from_id", 0), 7)
        assert names(self.described(module, [state])) == ["state.0"]

    def test_the_state_dict(self, tmp_path):
        entries = [{"name": "mean", "isBuffer": True}, {"name": "w"}]
        module = {"submodules": [{"name": "bn", "parameters": entries}]}
        with pytest.warns(UserWarning, match="program"):
            ptfmt.convert(self.described(module, []), tmp_path / "a.pt", state_dict=True)
        found = ptfmt.load(tmp_path / "a.pt")
        assert (list(found), list(found._metadata)) == (["bn.w", "bn.mean"], ["", "bn"])

    def test_a_quantized_tensor_in_the_json(self):
        module = {"parameters": [{"name": "w", "tensorId": "0"}]}
        data = self.described(module, [], isQuantized=True, scale=0.5, zeroPoint="1")
        assert ptfmt.load(data)["w"].dequantize().tolist() == [1, 2]


class TestPackages:
    def test_one_pickle(self):
        with ptfmt.open(FILES / "package.pt") as checkpoint:
            assert (checkpoint.format, list(checkpoint)) == ("package", MODEL)
            assert checkpoint["bn.running_var"].numpy().tolist() == [1, 1]

    @pytest.mark.torch
    @pytest.mark.filterwarnings("ignore:TypedStorage")
    def test_several_pickles(self, torch, monkeypatch):
        from torch.package import PackageExporter, package_exporter

        monkeypatch.setattr(package_exporter, "_gate_torchscript_serialization", False)
        net, file = (
            torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)),
            io.BytesIO(),
        )
        forms = {
            "eager.pkl": net,
            "weights": net.state_dict(),
            "graph.pkl": torch.fx.symbolic_trace(net),
            "script.pkl": torch.jit.script(net),
        }
        with PackageExporter(file) as exporter:
            exporter.extern("**")
            exporter.save_text("m", "notes.txt", "text")
            for form, value in forms.items():
                exporter.save_pickle("m", form, value)
        with ptfmt.open(file.getvalue()) as checkpoint:
            found = {name: tensor.numpy().tolist() for name, tensor in checkpoint.items()}
        weights = net.state_dict().items()
        assert found == {f"m/{form}.{key}": w.tolist() for form in forms for key, w in weights}


class TestOtherLibraries:
    def test_an_npu_tensor(self):
        with ptfmt.open(FILES / "npu.pt") as checkpoint:
            assert (list(checkpoint), checkpoint["w"].shape) == (["w", "b"], (2, 3))

    def test_a_tensor_of_an_unknown_function_is_remarked_on(self, cli):
        w = call("vendor._rebuild", storage_id("0", 3), 0, (3,), (1,))
        Path("a.pt").write_bytes(archive({"w": w}, ramp(3).tobytes()))
        assert "'w.0'" in cli("ls", "a.pt").err

    def test_dill(self):
        tree = ptfmt.load(FILES / "dill_numpy.pt")
        assert same(tree["mean"], np.arange(3.0))
        assert (tree["set"], tree["range"]) == ({1}, range(2))

    def test_other_text_for_dill_to_evaluate_stays_inert(self):
        data = archive(call("dill._dill._eval_repr", "range(0, len('a'))"), b"")
        assert ptfmt.load(data).args == ("range(0, len('a'))",)
        with pytest.raises(ptfmt.UnsupportedError, match="_eval_repr"):
            ptfmt.load(data, weights_only=True)

    @pytest.mark.needs("dill")
    @pytest.mark.parametrize("protocol", [2, 4])
    def test_what_dill_writes(self, protocol):
        import dill

        values = [{1}, frozenset([2]), slice(1, 2), range(1, 9, 2), ..., bytearray(b"a"), 1j, b""]
        array = np.asfortranarray(ramp(6).reshape(2, 3))
        found, found_array = ptfmt.load(dill.dumps([values, array], protocol))
        assert found == values
        assert same(found_array, array)

    @pytest.mark.parametrize("name", ["joblib_array.pkl", "joblib_zlib.pkl"])
    def test_joblib_is_named(self, name):
        with pytest.raises(ptfmt.NotACheckpointError, match=r"joblib\.load"):
            ptfmt.open(FILES / name)

    @pytest.mark.needs("joblib")
    @pytest.mark.parametrize("compress", [0, 1, 9, "gzip", "bz2", "xz"])
    def test_what_joblib_writes(self, compress):
        import joblib

        file = io.BytesIO()
        joblib.dump({"w": np.full(9, ord("."), np.uint8)}, file, compress=compress)
        with pytest.raises(ptfmt.NotACheckpointError, match=r"joblib\.load"):
            ptfmt.open(file.getvalue())


class TestEmbeddedCheckpoints:
    @pytest.mark.parametrize("name", ["embedded_bytes.pkl", "extra_state.pt"])
    @pytest.mark.parametrize("command", ["ls", "info"])
    def test_the_field_is_named_and_can_be_read(self, cli, name, command):
        (field,) = re.findall(r"--key '(.*)'", cli(command, FILES / name).err)
        advice = f"--key '{field}'"
        assert advice in cli("convert", FILES / name, "outer.safetensors").err
        assert advice not in cli("convert", FILES / name, "out.safetensors", "--key", field).err
        if name == "extra_state.pt":
            assert field == "fc._extra_state"
            data = ptfmt.load(FILES / name)[field].state[0]
            assert names("out.safetensors") == names(data) != []
        else:
            assert names("out.safetensors") == MODEL

    @pytest.mark.parametrize(
        "data",
        [
            saved({"w": ramp(3)}),
            bytearray(saved({"w": ramp(3)})),
            legacy({"w": dense(storage_id("0", 3, None), (3,), (1,))}, {"0": ramp(3)}),
            pickle.dumps({"w": ramp(3)}),
        ],
        ids=["zip", "bytearray", "legacy", "pickle"],
    )
    def test_each_format(self, cli, data):
        ptfmt.save({"runs": [{"best": data}], "other": pickle.dumps([1])}, "a.pt")
        assert "--key 'runs.0.best'" in cli("ls", "a.pt").err
        assert "other" not in cli("ls", "a.pt").err
        assert ptfmt.load("a.pt")["runs"][0]["best"] == data
        cli("convert", "a.pt", "b.pt", "--key", "runs.0.best")
        assert same(ptfmt.load("b.pt")["w"], ramp(3))
        assert cli("show", "a.pt", "runs.0.best.w", "--json").json["values"] == [1, 2, 3]


def test_numpy_weights_are_shown(cli):
    assert listed(cli("ls", FILES / "numpy_weights.pkl")) == [f"model.{key}" for key in MODEL]
    summary = cli("info", FILES / "numpy_weights.pkl", "--json").json
    assert (summary["kinds"], summary["parameters"]) == ({"numpy": 7}, 17)


def test_numpy_arrays_are_shown_among_tensors(cli):
    value = {"mean": ramp(2), "labels": np.array(["a"])}
    Path("a.pkl").write_bytes(pickle.dumps(value | {"again": value["mean"]}))
    entries = cli("ls", "a.pkl", "--json").json
    assert [(e["name"], e["tied_to"]) for e in entries] == [("mean", None), ("again", "mean")]


def test_a_scripted_quantized_module():
    assert names(FILES / "scripted_quantized.pt") == ["conv.weight", "conv.bias"]


def test_a_module_with_extras(cli):
    path = FILES / "module_with_extras.pt"
    assert names(path)[: len(MODEL)] == [f"ema.{key}" for key in MODEL]
    cli("convert", path, "out.pt", "--key", "ema", "--state-dict")
    assert list(ptfmt.load("out.pt")) == MODEL


def test_a_quantized_state_dict():
    packed = ["fc._packed_params._packed_params.0", "fc._packed_params._packed_params.1"]
    assert names(FILES / "quant_linear.pt")[:4] == ["fc.scale", "fc.zero_point", *packed]


class TestSalvage:
    def test_a_freed_storage(self, cli):
        assert "freed before the save" in cli("ls", FILES / "freed_storage.pt", status=3).err
        result = cli("repack", FILES / "freed_storage.pt", "out.pt", "--salvage", status=1)
        assert "lost" in result.out
        assert "freed" in result.out
        assert names("out.pt") == ["good"]
        assert ptfmt.load("out.pt")["good"].shape == (3,)

    def test_a_shrunken_storage_in_a_stream(self, cli):
        storage = storage_id("0", 3, None)
        tree = {"long": dense(storage, (4,), (1,)), "good": dense(storage, (3,), (1,))}
        Path("a.pt").write_bytes(legacy(tree, {"0": ramp(3)}))
        cli("repack", "a.pt", "out.pt", "--salvage", status=1)
        assert names("out.pt") == ["good"]
        assert same(ptfmt.load("out.pt")["good"], ramp(3))

    def test_bytes_after_the_last_tensor(self, cli):
        path = FILES / "trailing.safetensors"
        assert "--salvage" in cli("ls", path, status=3).err
        cli("repack", path, "out.pt", "--salvage")
        data = path.read_bytes()
        assert ptfmt.load("out.pt")["w"].tobytes() == data[8 + data[0] : -16]


def one_save(form, number):
    if form == "zip":
        # An archive in the data has an end record too, which is not this one's.
        return saved({"n": number, "w": np.frombuffer(saved({}), np.uint8).copy()})
    if form == "legacy":
        return legacy(
            {"n": number, "w": dense(storage_id("0", 3, None), (3,), (1,))}, {"0": ramp(3)}
        )
    padding = bytes(200_000 if form == "long pickle" else 0)
    return pickle.dumps({"n": number, "padding": padding})


class TestSeveralSaves:
    @pytest.mark.parametrize("name", ["twice_zip.pt", "twice_legacy.pt", "several_pickles.pkl"])
    def test_the_user_is_told_and_can_open_each(self, cli, name):
        Path(name).write_bytes((FILES / name).read_bytes())
        message = cli("ls", name, status=None).err
        count = int(re.search(r"holds (\d) saves", message)[1])
        assert f"'{name}/{count - 1}'" in message
        trees = [ptfmt.load(f"{name}/{number}") for number in range(count)]
        if name.startswith("twice"):
            assert [list(tree) for tree in trees] == [["first"], ["second"]]
        else:
            assert trees[0] == {"lr": 0.1}

    @pytest.mark.parametrize("first", ["zip", "legacy", "pickle"])
    @pytest.mark.parametrize("later", ["zip", "legacy", "pickle", "long pickle"])
    def test_any_formats_in_a_row(self, cli, first, later):
        Path("a.pt").write_bytes(one_save(first, 0) + one_save(later, 1) + one_save(later, 2))
        assert "holds 3 saves" in cli("info", "a.pt", status=None).err
        assert [ptfmt.load(f"a.pt/{number}")["n"] for number in range(3)] == [0, 1, 2]
        with pytest.raises(ptfmt.NotACheckpointError, match="from 0 to 2"):
            ptfmt.load("a.pt/3")

    @pytest.mark.parametrize("read", [ptfmt.load, lambda path: ptfmt.open(path).close()])
    def test_a_program_is_told_too(self, read):
        with pytest.warns(UserWarning, match=r"holds 2 saves.*twice_legacy\.pt/1") as caught:
            read(FILES / "twice_legacy.pt")
        assert [warning.filename for warning in caught] == [__file__]

    @pytest.mark.filterwarnings("error")
    def test_a_file_object_gives_its_saves_in_turn(self):
        with (FILES / "twice_legacy.pt").open("rb") as file:
            assert [list(ptfmt.load(file)) for _ in range(2)] == [["first"], ["second"]]

    def test_a_member_may_still_be_called_by_a_number(self, tmp_path):
        (tmp_path / "a.zip").write_bytes(zipped({"0": saved(5), "1": saved(6)}))
        assert ptfmt.load(tmp_path / "a.zip" / "1") == 6


def test_a_failed_save():
    with pytest.raises(ptfmt.NotACheckpointError, match="save that made this file failed"):
        ptfmt.open(FILES / "aborted_save.pt")


def test_an_unknown_record(cli):
    assert "future_record" in cli("info", FILES / "unknown_record.pt").out
    assert cli("info", FILES / "unknown_record.pt", "--json").json["unknown_records"] == [
        "future_record"
    ]
    for usual in ("npu.pt", "script_six.pt"):
        assert cli("info", FILES / usual, "--json").json["unknown_records"] == []
