"""Reading the .npz files that numpy writes."""

import io
import pickle

import numpy as np
import pytest

import ptfmt
from tests.support.archives import put, unzipped, zipped
from tests.support.arrays import NUMPY_NAMES, random_array, same_bits
from tests.support.damage import flipped
from tests.support.model import CLEAN, check
from tests.support.streams import CountingFile

SAVERS = [np.savez, np.savez_compressed]
PAIR = {"a": random_array((400, 9), "float32"), "b": np.arange(5)}


def npz(arrays, save=np.savez):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize("save", SAVERS)
def test_every_dtype_and_order(save, tmp_path):
    arrays = {name: random_array((4, 5), name) for name in NUMPY_NAMES}
    arrays |= {"A": np.asfortranarray(random_array((3, 4, 5), "int16")), "a": np.array(2.5)}
    arrays |= {"in/folder.npy": np.zeros((0, 2)), "large": random_array((700, 500), "float32")}
    check(put(tmp_path, npz(arrays, save)), arrays)
    swapped = {name: a.byteswap().view(a.dtype.newbyteorder()) for name, a in arrays.items()}
    check(put(tmp_path, npz(swapped, save)), arrays)


@pytest.mark.parametrize("save", SAVERS)
def test_values_that_are_not_tensors(save):
    values = {"labels": np.array(["cat", "émeu"]), "day": np.array(["2020-02-29"], "M8[D]")}
    data = npz({**values, "options": np.array({"lr": 0.1}), **PAIR}, save)
    loaded = ptfmt.load(data)
    assert all(same_bits(loaded[name], array) for name, array in {**values, **PAIR}.items())
    assert "options" in loaded
    with ptfmt.open(data) as ck:
        assert (ck.format, list(ck)) == ("npz", ["a", "b"])


def test_opening_is_lazy_and_offsets_are_true(tmp_path):
    data = npz(PAIR)
    with ptfmt.open(file := CountingFile(data)) as ck:
        assert file.bytes_read < 3000
        assert ck["a"].file_offset == data.index(PAIR["a"].tobytes())


@pytest.mark.parametrize("save", SAVERS)
def test_tensors_can_be_pickled(save, tmp_path):
    with ptfmt.open(put(tmp_path, npz(PAIR, save)), shared=True) as ck:
        assert same_bits(pickle.loads(pickle.dumps(ck["a"])).numpy(), PAIR["a"])


@pytest.mark.parametrize("save", SAVERS)
def test_one_damaged_array_spares_the_other(save):
    data = npz(PAIR, save)
    assert ptfmt.verify(data).verified == ["a", "b"]
    data = flipped(data, data[9000:9100])
    with ptfmt.open(data) as ck:
        assert same_bits(ck["b"].numpy(), PAIR["b"])
        with pytest.raises(ptfmt.CorruptError, match=r"tensor 'a': record 'a.npy'"):
            ck["a"].numpy()
    assert [problem.tensor for problem in ptfmt.verify(data).problems] == ["a"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"(5,)", b"(6,)", "take 48 bytes, but it has 40"),
        (b"(5,)", b"(-5)", "cannot be understood"),
        (b"False", b"1 + 1", "cannot be understood"),
        (b"'<i8'", b"'<i7'", "numpy has no dtype"),
        (b"'<i8'", b"[(1)]", "cannot be understood"),
        (b"NUMPY", b"NUMBY", "does not begin"),
        (b"\1\0v\0", b"\1\0v\1", "claims to be 384"),
    ],
)
def test_a_bad_header(old, new, message):
    member = unzipped(npz({"b": np.arange(5, dtype="<i8")}))["b.npy"]
    with pytest.raises(ptfmt.Error, match=f"tensor 'b'.*{message}"):
        ptfmt.open(zipped({"b.npy": member.replace(old, new)}))


RECORD = np.dtype([("step", ">i4"), ("loss", "f8", (2,)), ("in", [("tag", "U3"), ("x", "S2")])])
ODD = {
    "records": np.array([(1, [0.5, 2], ("é'", b"ab")), (2, [3, 4], ("", b""))], RECORD),
    "one record": np.ones((), [("a", "f4")]),
    "no records": np.zeros((0, 3), RECORD),
    "no fields": np.zeros(2, []),
    "padded": np.ones(3, np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    "odd names": np.ones(2, [("шаг", "i2"), ("a'+\"(", "i2"), (("title", "b"), "f4")]),
    "wide": np.ones(2, [(f"column_{n}", "f4") for n in range(3000)]),
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3).astype([("a", "i8")])),
    "long double": np.arange(3, dtype=np.longdouble),
    "void": np.frombuffer(b"abcd", "V2"),
}


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("name", ODD)
def test_an_odd_array_is_read_with_the_others(name, save):
    data = npz({"odd": ODD[name], **PAIR}, save)
    loaded, expected = ptfmt.load(data), np.load(io.BytesIO(data), max_header_size=10**6)["odd"]
    assert all(same_bits(loaded[key], array) for key, array in PAIR.items())
    assert loaded["odd"].dtype == expected.dtype.newbyteorder("=")
    assert loaded["odd"].shape == expected.shape
    assert (loaded["odd"] == expected).all()


@pytest.mark.parametrize(
    "descr",
    ["[('a', print('ran'))]", "[" + "1+" * 99_999 + "1]", "[" * 9999, "[]" * 99_999, "[('a',)]"],
    ids=range(5),
)
def test_a_hostile_structured_header(descr, capsys):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': (1,)}}".encode()
    member = b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text
    with pytest.raises(ptfmt.CorruptError, match="cannot be understood"):
        ptfmt.open(zipped({"b.npy": member}))
    assert not capsys.readouterr().out


KEYS = ["enc/._scale", "._w", ".git/w", ".cache/w", "__MACOSX/w", "a.journal/w", "data.pkl", "a/"]


@pytest.mark.parametrize("keys", [KEYS, *([key] for key in KEYS), ["top/a", "top/A"]])
def test_every_key_is_kept(keys):
    arrays = {key: np.full(2, number) for number, key in enumerate(keys)}
    check(npz(arrays), arrays)


def test_other_files_among_the_arrays():
    note = {"__MACOSX/._a.npy": b"\0\5\x16\7" + bytes(200)}
    members = unzipped(npz(PAIR)) | {"about.json": b'{"lr": 1}'}
    loaded = ptfmt.load(zipped(note | members))
    expected = np.load(io.BytesIO(zipped(members)))
    assert list(loaded) == list(expected)
    assert loaded["about.json"] == expected["about.json"]
    assert same_bits(loaded["a"], expected["a"])


def test_a_zip_of_a_checkpoint_and_an_array_is_no_npz():
    check(zipped(unzipped(npz(PAIR)) | {"model.pt": CLEAN}))
