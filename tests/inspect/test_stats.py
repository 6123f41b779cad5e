"""`ptfmt stats`, against exact arithmetic, numpy and torch."""

import io
import pickle
import statistics
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ptfmt
from tests.support.arrays import arange, view
from tests.support.cases import VALID_CASES
from tests.support.damage import flip
from tests.support.saving import saved, saved_at


def row_of(cli, value):
    saved_at("m.pt", {"w": value})
    return cli("stats", "m.pt", "--json").json[0]


def check(row, values):
    with np.errstate(invalid="ignore"):
        values = np.asarray(values)
        values = np.abs(values.astype(complex)) if values.dtype.kind == "c" else values
        values = values.astype(np.float64).ravel()
    counts = values.size, (values == 0).sum(), np.isnan(values).sum(), np.isinf(values).sum()
    assert (row["count"], row["zeros"], row["nan"], row["inf"]) == counts
    finite = values[np.isfinite(values)]
    if not finite.size:
        assert [row[key] for key in ("min", "max", "mean", "std")] == [None] * 4
        return
    assert (float(row["min"]), float(row["max"])) == (finite.min(), finite.max())
    scale = np.abs(finite).max() or 1
    assert row["mean"] / scale == pytest.approx((finite / scale).mean(), rel=1e-12, abs=1e-15)
    assert row["std"] / scale == pytest.approx((finite / scale).std(), rel=1e-12, abs=1e-15)


DTYPES = ["float64", "float32", "float16", "complex64", "int64", "uint32", "int16", "int8"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz]


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 1, 511, 512, 2**16 + 1, 2**17 - 1, 2**17, 2**19 + 3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_bits_of_every_width(cli, dtype, size):
    values = np.frombuffer(np.random.default_rng(0).bytes(size * np.dtype(dtype).itemsize), dtype)
    check(row_of(cli, values), values)


@pytest.mark.parametrize(
    "values",
    [
        1e9 + np.random.default_rng(0).normal(size=70_000) * 1e-6,
        np.array([1e308, -1.7e308, 1.7e308]),
        np.array([1e-310, 3e-310]),
        np.array([0.1] * 3),
        np.array([2**63 - 1, 2**63 - 2, 2**63 - 6]),
        np.array([-(2**63), 1 - 2**63]),
        np.array([2**64 - 1, 2**64 - 3], "uint64"),
    ],
)
def test_nothing_cancels_or_overflows(cli, values):
    row, exact = row_of(cli, values), values.tolist()
    assert (row["min"], row["max"]) == (min(exact), max(exact))
    assert row["mean"] == pytest.approx(statistics.mean(exact), rel=1e-14, abs=0)
    if abs(exact[0]) < 1e100 and abs(exact[0]) > 1e-100:
        assert row["std"] == pytest.approx(statistics.pstdev(exact), rel=1e-12, abs=0)
    else:
        check(row, values)


def test_views_and_ties_over_several_jobs(cli):
    base = np.random.default_rng(0).normal(size=(1100, 2000)).astype("float32")
    base[-1, -1] = np.inf
    storage = ptfmt.Storage.from_array(base)
    layouts = {
        "whole": ((1100, 2000), (2000, 1), 0),
        "tied": ((1100, 2000), (2000, 1), 0),
        "transposed": ((2000, 1100), (1, 2000), 0),
        "rows": ((1099, 2000), (2000, 1), 2000),
        "columns": ((1100, 500), (2000, 3), 1),
        "expanded": ((3, 50_000), (0, 1), 7),
    }
    make = ptfmt.Tensor.from_storage
    saved_at("m.pt", {name: make(storage, "float32", *form) for name, form in layouts.items()})
    rows = cli("stats", "m.pt", "--json").json
    for row, (shape, stride, offset) in zip(rows, layouts.values(), strict=True):
        steps = [4 * step for step in stride]
        check(row, np.lib.stride_tricks.as_strided(base.ravel()[offset:], shape, steps))


def test_an_expanded_tensor_is_read_once(cli):
    row = row_of(cli, view(arange(2), (2**40, 2), (0, 1), 0))
    assert (row["count"], row["std"]) == (2**41, 0.5)


def test_a_compressed_file(cli):
    values = arange(300_001)
    np.savez_compressed("m.npz", w=values)
    assert zipfile.ZipFile("m.npz").infolist()[0].compress_type
    check(cli("stats", "m.npz", "--json").json[0], values)


def test_float4_pairs(cli):
    for size in (100, 1000):
        bits = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
        pairs = ptfmt.Tensor.from_storage(ptfmt.Storage.from_array(bits), "float4_e2m1fn_x2", size)
        check(row_of(cli, pairs), np.append(bits & 15, bits >> 4).view(ml_dtypes.float4_e2m1fn))


def test_sparse_entries_at_one_place_add_up(cli, monkeypatch):
    repeated = ptfmt.SparseTensor([[2, 0, 2]], np.array([1.0, 5, -1]), (4,))
    ordered = ptfmt.SparseTensor([[0, 2]], np.array([1.0, 5]), (4,))
    check(row_of(cli, repeated), [5, 0, 0, 0])
    monkeypatch.setattr("ptfmt._inspect.tabulating._MAX_COALESCED", 0)
    check(row_of(cli, ordered), [1, 0, 5, 0])
    row = row_of(cli, repeated)
    assert (row["max"], "too many to coalesce" in row["note"]) == (None, True)
    cli("stats", "m.pt", "--nonfinite", status=1)


def test_what_lies_between_items_is_left_out(cli):
    values = np.array([np.nan, 1, 2, np.nan, 3, np.nan])
    check(row_of(cli, ptfmt.JaggedTensor(values, [1, 4, 6], [2, 1])), [1, 2, 3])
    check(row_of(cli, ptfmt.JaggedTensor(values, [1, 2, 3])), [1, 2])
    check(row_of(cli, ptfmt.NestedTensor(values, [[2], [2]], [[1], [2]], [1, 2])), [1, 2, 2, 3])


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tier", ["sparse", "quantized", "nested", "views", "dtypes"])
def test_the_cases_as_torch_has_them(cli, torch, tier):
    checked = 0
    for path in sorted((VALID_CASES / tier).glob("*.pt")):
        if "skeleton" in path.stem:
            continue
        try:
            loaded = torch.load(path, weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, TypeError):  # Some are for older releases.
            continue
        tensors = loaded if isinstance(loaded, dict) else {"": loaded}
        for row in cli("stats", path, "--json").json:
            tensor = tensors.get(row["name"])
            if not torch.is_tensor(tensor) or row["count"] is None or "float4" in row["dtype"]:
                continue
            if row["count"] > 2**24:  # a sparse tensor that torch cannot make dense
                continue
            if tensor.is_nested:
                tensor = torch.cat([item.reshape(-1) for item in tensor.unbind()])
            tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            wide = tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)
            check(row, wide.resolve_conj().resolve_neg().numpy())
            checked += 1
    assert checked > 2


def test_nonfinite(cli):
    saved_at("m.pt", {"fine": arange(2), "nan": np.array([np.nan, 0, 2]), "inf": np.array(-np.inf)})
    assert cli("stats", "m.pt", "--nonfinite", status=1).rows == [
        ["nan", "float64", "[3]", "0", "2", "1", "1", "1", "1", "0"],
        ["inf", "float64", "[]", "-", "-", "-", "-", "0", "0", "1"],
    ]
    assert len(cli("stats", "m.pt").rows) == 3
    assert cli("stats", "m.pt", "f*", "--nonfinite").out == ""
    assert cli("stats", "m.pt", "f*", "--nonfinite", "--json").json == []
    assert "did you mean 'fine'" in cli("stats", "m.pt", "fien", "--nonfinite", status=2).err


def test_what_has_no_values_is_named(cli):
    inner = {"data": np.array([np.nan])}
    wrapper = ptfmt.WrapperTensor("lib.Scaled", 1, "float32", attrs=inner)
    tree = {"meta": ptfmt.empty(2, "float32", device="meta"), "w": wrapper}
    saved_at("m.pt", tree, allow_globals=["lib.Scaled"])
    assert cli("stats", "m.pt", "--json").json[0]["note"] == "no data"
    assert "not measured: 'meta'\n" in cli("stats", "m.pt", "--nonfinite", status=1).err
    assert cli("stats", "m.pt", "w", "--nonfinite", status=1).rows[0][0] == "w.data"
    cli("stats", "m.pt", "meta", "--nonfinite", status=1)


@pytest.mark.parametrize(
    "value",
    [
        np.ma.array([np.nan]),
        np.array([np.nan], np.longdouble),
        np.array([(1, np.nan)], "i4,f4"),
        np.array([None, np.nan]),
        np.array([None, [np.nan]], object),
        b"PK\3\4" + bytes(26) + b"cut/data.pkl",
    ],
)
def test_nonfinite_does_not_pass_what_it_cannot_measure(cli, value):
    Path("m.pkl").write_bytes(pickle.dumps({"fine": np.ones(1), "odd": [{"x": value}]}))
    result = cli("stats", "m.pkl", "--nonfinite", status=1)
    assert "not measured: 'odd.0.x'" in result.err and "no NaN" not in result.err
    cli("stats", "m.pkl", "fine", "--nonfinite")


def test_nonfinite_passes_values_that_are_no_numbers(cli):
    labels = {"text": np.array(["a"]), "objects": np.array(["a", None]), "raw": b"bytes"}
    Path("m.pkl").write_bytes(pickle.dumps({"w": np.ones(1), **labels}))
    assert "no NaN or infinity in 1 tensor" in cli("stats", "m.pkl", "--nonfinite").err


@pytest.mark.parametrize("wrap", [bytes, io.BytesIO])
@pytest.mark.parametrize("last", [1, np.nan])
def test_a_checkpoint_inside_a_field_is_measured(cli, wrap, last):
    innermost = saved({"x": np.array([0.0, last])})
    Path("m.pkl").write_bytes(pickle.dumps({"model": wrap(saved({"deep": innermost}))}))
    assert [row["name"] for row in cli("stats", "m.pkl", "--json").json] == ["model.deep.x"]
    cli("stats", "m.pkl", "model", "--nonfinite", status=0 if last == 1 else 1)


def test_a_skeletons_zeros_are_not_measured(cli):
    ptfmt.create({"w": ptfmt.empty(2, "float32")}, "s.pt")
    assert cli("stats", "s.pt", "--json", status=1).json[0]["zeros"] is None


@pytest.mark.parametrize("size", [50, 2**15, 2**15 + 1, 2**21 + 1])
@pytest.mark.parametrize("step", [1, 2])
def test_damage_is_an_error(cli, size, step):
    values = arange(size, dtype="float32")
    saved_at("m.pt", {"w": view(values, (size // step,), (step,), 0)}, whole_storages=True)
    flip("m.pt", values[-4:])
    assert "m.pt: tensor 'w'" in cli("stats", "m.pt", status=3).err
    cli("stats", "m.pt", "--no-verify")
