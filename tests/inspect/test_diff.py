from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import arange, view
from tests.support.cases import case
from tests.support.damage import flip
from tests.support.saving import saved_at


def compared(cli, a, b, *flags, status=1):
    saved_at("a.pt", {"w": a})
    saved_at("b.pt", {"w": b})
    return cli("diff", "a.pt", "b.pt", "--json", *flags, status=status).json["differences"]


def test_each_kind_of_change(cli):
    moved = arange(6)
    moved[[1, 4]] += [0.25, -2]
    saved_at(
        "a.pt", {"same": arange(2), "gone": arange(1), "shape": arange(2, 3), "moved": arange(6)}
    )
    np.savez("b.npz", same=arange(2), new=arange(1), shape=arange(3, 2), moved=moved)
    report = cli("diff", "a.pt", "b.npz", "--json", status=1).json
    changes = {d["name"]: d["change"] for d in report["differences"]}
    assert changes == {"gone": "removed", "shape": "reshaped", "moved": "changed", "new": "added"}
    assert report["same"] == 1
    text = cli("diff", "a.pt", "b.npz", status=1).out
    assert "2 of 6 values, largest difference 2\n" in text


def test_layout_is_no_difference(cli):
    values = arange(700, 800)
    assert compared(cli, values, np.asfortranarray(values), status=0) == []
    assert compared(cli, view(values, (700, 2), (800, 1), 3), values[:, 3:5], status=0) == []


def test_a_change_in_the_last_element_of_a_transposed_tensor(cli):
    values = arange(700, 800)
    other = values.copy()
    other[-1, -1] += 8
    (found,) = compared(cli, np.asfortranarray(values), other)
    assert (found["count"], found["size"], found["largest"]) == (1, 560_000, 8)


@pytest.mark.parametrize(("atol", "rtol"), [(0, 0), (0.05, 0), (0, 0.1), (0.02, 0.03)])
def test_tolerances_are_numpy_s(cli, atol, rtol):
    generator = np.random.default_rng(1)
    a = generator.normal(size=500)
    b = a + generator.normal(size=500) / 10
    a[:4], b[:4] = [np.nan, np.inf, np.inf, 1], [np.nan, np.inf, -np.inf, np.inf]
    (found,) = compared(cli, a, b, "--atol", atol, "--rtol", rtol)
    assert found["count"] == (~np.isclose(a, b, rtol, atol, equal_nan=True)).sum()


@pytest.mark.parametrize(
    ("a", "b", "largest"),
    [
        (np.array([2**62 + 1]), np.array([2**62]), 1),
        (np.array([2**64 - 1], "uint64"), np.array([-1]), 2.0**64),
        (np.array([2**53 + 1]), np.array([2.0**53]), 1),
        (np.array([0], "uint8"), np.array([255], "uint8"), 255),
        (np.array([True]), np.array([False]), 1),
        (np.array([3 + 4j]), np.array([0j]), 5),
        (np.array([np.nan, 1]), np.array([0.0, 5]), "nan"),
    ],
)
def test_differences_are_exact(cli, a, b, largest):
    assert compared(cli, a, b)[0]["largest"] == largest


def test_a_new_dtype_is_a_difference_only_without_a_tolerance(cli):
    assert compared(cli, arange(3), arange(3, dtype="float16"))[0]["change"] == "retyped"
    assert compared(cli, arange(3), arange(3, dtype="float16"), "--atol", "1e-9", status=0) == []


def test_other_kinds(cli):
    def sparse(index, value):
        return ptfmt.SparseTensor([[index]], np.array([value]), (4,))

    def quantized(scale):
        return ptfmt.QuantizedTensor(arange(3, dtype="int8"), scale, 0)

    assert compared(cli, sparse(1, 2.0), sparse(1, 2.5))[0]["largest"] == 0.5
    assert compared(cli, sparse(1, 2.0), sparse(2, 2.0), "--atol", 5)[0]["count"] == 1
    assert "scale 0.25" in compared(cli, quantized(0.5), quantized(0.25))[0]["detail"]
    meta = ptfmt.empty(3, "float32", device="meta")
    assert compared(cli, meta, arange(3))[0]["detail"] == "no data -> dense"
    assert compared(cli, meta, meta, status=0) == []


def test_pickled_numpy_arrays_are_compared(cli):
    saved_at("none.pt", {})
    report = cli("diff", case("objects/numpy_arrays"), "none.pt", "--json", status=1).json
    assert {d["change"] for d in report["differences"]} == {"removed"}


def test_damage_is_an_error_not_a_difference(cli):
    Path("b.pt").write_bytes(saved_at("a.pt", {"w": arange(50)}).read_bytes())
    flip("b.pt", arange(50))
    assert "b.pt: tensor 'w'" in cli("diff", "a.pt", "b.pt", status=3).err
    cli("diff", "a.pt", "b.pt", "--no-verify", status=1)


def test_a_skeletons_zeros_are_no_proof_of_equality(cli):
    saved_at("a.pt", {"w": np.zeros(4)})
    saved_at("b.pt", {"w": np.zeros(4)}, skip_data=True)
    assert "not known to be wholly filled" in cli("diff", "a.pt", "b.pt", status=1).out
    cli("finalize", "b.pt", "--assume-filled")
    cli("diff", "a.pt", "b.pt")
