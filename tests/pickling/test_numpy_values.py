"""Pickled numpy values, with numpy's own pickler as the source."""

import argparse
import pickle
import zipfile
from io import BytesIO

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import ml_cases, ramp, same
from tests.support.damage import assert_no_cut_or_flip_escapes
from tests.support.pickles import built, call, dumps, name, old_string
from tests.support.saving import saved

CODES = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", "S3", "U3", ">i4", ">c8"]
ARRAYS = {
    **{code: ramp(2, 3, dtype=code) for code in CODES},
    **dict(ml_cases(lambda ml: [("bfloat16", ramp(3, dtype=ml.bfloat16))])),
    **dict(ml_cases(lambda ml: [("float8", ramp(3, dtype=ml.float8_e5m2))])),
    "fortran": ramp(2, 3).T,
    "permuted": ramp(2, 3, 4).transpose(1, 2, 0),
    "strided": ramp(4, 4)[::2, ::-1],
    "0-d": ramp(),
    "empty": ramp(0, 3),
    "dates": np.array(["2020-01-02", "NaT"], "M8[D]"),
    "durations": np.array([1, 2], "m8[25ms]"),
    "big-endian text": np.array(["aé"], ">U2"),
    "void": np.frombuffer(b"abcd", "V2"),
    "records": np.array([(1, [2.5, 3], "é")], [("a", "<i2"), ("b", ">f4", (2,)), ("c", "U1")]),
}


def native(array):
    return (
        array
        if array.dtype.isnative or array.dtype.names
        else array.astype(array.dtype.newbyteorder("="))
    )


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize("kind", ARRAYS)
def test_arrays(kind, protocol):
    data = pickle.dumps([ARRAYS[kind], ARRAYS[kind].dtype], protocol)
    array, dtype = ptfmt.load(data, weights_only=True)
    assert type(array) is np.ndarray
    assert array.flags.writeable
    assert same(array, native(ARRAYS[kind]))
    assert dtype == ARRAYS[kind].dtype


@pytest.mark.parametrize("package", [b"numpy.core.", b"numpy._core."])
def test_scalars_under_either_name(package):
    scalars = [np.float64(0.1), np.int8(-3), np.True_, np.complex64(1j), np.str_("é"), np.str_("")]
    scalars += [np.bytes_(b"a"), np.datetime64("2020-01-02T03")]
    scalars += ml_cases(lambda ml: [ml.bfloat16(1.5)])
    data = pickle.dumps(scalars, 2).replace(b"numpy._core.", b"numpy.core.")
    with ptfmt.open(data.replace(b"numpy.core.", package)) as checkpoint:
        assert [(type(x), x) for x in checkpoint.tree] == [(type(x), x) for x in scalars]
        assert checkpoint.foreign_globals == []


def dtype(code, order="<", flags=0):
    return built(call("numpy.dtype", code, 0, 1), (3, order, None, None, None, -1, -1, flags))


def array(shape, kind, data):
    empty = call(
        "numpy.core.multiarray._reconstruct", name("numpy.ndarray"), (0,), old_string(b"b")
    )
    return dumps(built(empty, (1, shape, kind, False, data)))


@pytest.mark.parametrize("data", [b"ab", "é".encode(), b"\xff\xfe"])
def test_python_2_wrote_the_data_as_a_string(data):
    assert ptfmt.load(array((2,), dtype(old_string(b"u1")), old_string(data))).tobytes() == data


@pytest.mark.parametrize(
    "value",
    [
        np.array(["a", None]),
        np.zeros(1, [("a", "O")]),
        np.zeros(1, [("a", [("b", "i4")])]),
        np.ma.array([1, 2], mask=[0, 1]),
    ],
)
def test_what_cannot_be_rebuilt_safely_stays_opaque(value):
    data = pickle.dumps(value, 2)
    assert type(ptfmt.load(data)) is ptfmt.Opaque
    with pytest.raises(ptfmt.UnsupportedError, match="numpy"):
        ptfmt.load(data, weights_only=True)


def test_an_array_of_objects_reads_as_a_list():
    found = ptfmt.load(pickle.dumps(np.array(["cat", None, 3])))
    assert (found.to_plain(), found[0], len(found)) == (["cat", None, 3], "cat", 3)


def test_altered_flags_never_reach_numpy():
    assert type(ptfmt.load(array((1,), dtype("O8", "|", 0), b"A" * 8))) is ptfmt.Opaque
    assert ptfmt.load(array((1,), dtype("i8", "<", 63), b"A" * 8)).dtype.flags == 0


@pytest.mark.parametrize(
    ("shape", "code", "data"),
    [
        ((2,), "f4", b"1234567"),
        ((2,), "f4", b"123456789"),
        ((-1,), "u1", b"1"),
        ((1 << 62, 0, 1 << 62), "f4", b""),
        ((1,), "u1", [1]),
        ((1,), "U1", b"\xff" * 4),
    ],
)
def test_an_array_that_makes_no_sense_is_refused(shape, code, data):
    with pytest.raises(ptfmt.Error, match=r"numpy|shape"):
        ptfmt.load(array(shape, dtype(code), data))


def test_one_buffer_cannot_be_copied_without_end():
    first = pickle.dumps(np.zeros(1 << 16, np.uint8), 3)
    state = first.rindex(b"tq") + 2  # the memo entry of the array's state
    again = (
        array((), None, None).partition(b"(K\x01")[0][2:] + b"h" + first[state : state + 1] + b"b"
    )
    with pytest.raises(ptfmt.LimitError, match="copying arrays"):
        ptfmt.load(first[:-1] + again * 2000 + b".")


def test_damage_never_escapes():
    chosen = [ARRAYS[kind] for kind in ("permuted", "durations", "records")]
    assert_no_cut_or_flip_escapes(pickle.dumps([*chosen, np.float32(1)], 5))


def test_inside_an_object_they_are_saved_as_numpy_values_and_outside_as_torch_values():
    inside = argparse.Namespace(mean=ramp(3), best=np.float32(0.5))
    tree = ptfmt.load(pickle.dumps({"inside": inside, "outside": [ramp(2), np.float32(0.25)]}))
    tree["inside"].mean[0] = 9
    with zipfile.ZipFile(BytesIO(saved(tree["inside"], allow_globals=["argparse.Namespace"]))) as z:
        again = pickle.loads(z.read("archive/data.pkl"))
    assert same(again.mean, np.array([9, 2, 3], np.float32))
    assert type(again.best) is np.float32
    with ptfmt.open(saved(tree, allow_globals=["argparse.Namespace"])) as checkpoint:
        assert list(checkpoint) == ["outside.0"]
        assert type(checkpoint.tree["outside"][1]) is float
