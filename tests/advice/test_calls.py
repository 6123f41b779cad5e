"""What an error tells a caller in Python to do, done: each case has the call, and its mending."""

import collections
import dataclasses
import enum
import io
import pathlib
import pickle
import re
import types

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.support.archives import with_pickle
from tests.support.arrays import ramp, view
from tests.support.cases import case
from tests.support.pickles import dumps, record
from tests.support.samples import MODEL, SAMPLES, STATE

W = ramp(2, 3)
NAMESPACE = with_pickle(dumps(record("argparse.Namespace", name="run", state=3)))


def refusal(call, *args, **options):
    with pytest.raises(ptfmt.Error) as caught:
        call(*args, **options)
    return caught.value.cause


def reloaded(value, **options):
    file = io.BytesIO()
    ptfmt.save({"x": value}, file, **options)
    return ptfmt.load(file.getvalue(), assume_complete=True)["x"]


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray) else value


class Mode(str, enum.Enum):
    TRAIN = "train"


class Level(enum.IntEnum):
    HIGH = 2


class Net:
    def state_dict(self):
        return {"w": W}


class ArrayLike:
    shape, dtype = W.shape, W.dtype

    def __array__(self, dtype=None, copy=None):
        return W

    def __getitem__(self, index):
        return W[index]


class Rows(list):
    pass


# The value, the advice on it, how that is followed, and what must then be read back.
UNSAVABLE = [
    (np.dtype("f2"), "ptfmt.DType(dtype)", ptfmt.DType, ptfmt.DType("float16")),
    (np.float32, "ptfmt.DType(dtype)", ptfmt.DType, ptfmt.DType("float32")),
    (pathlib.PurePosixPath("a/b"), "with str()", str, "a/b"),
    (collections.defaultdict(list, a=1), "with dict()", dict, {"a": 1}),
    (collections.namedtuple("Pair", "a b")(1, 2), "with tuple()", tuple, (1, 2)),
    (Rows([1]), "with list()", list, [1]),
    (Mode.TRAIN, "its .value", lambda member: member.value, "train"),
    (Level.HIGH, "its .value", lambda member: member.value, 2),
    (Net(), "its .state_dict()", lambda net: net.state_dict()["w"], W),
    (ArrayLike(), "with np.asarray()", np.asarray, W),
    (np.ma.array([1, 2], mask=[0, 1], fill_value=9), ".filled()", np.ma.filled, [1, 9]),
    (np.array(["a"]), ".tolist()", np.ndarray.tolist, ["a"]),
    (np.array([1], "m8[s]"), ".astype()", lambda array: array.astype("i8"), [1]),
]


@pytest.mark.parametrize(("value", "advice", "follow", "expected"), UNSAVABLE)
def test_a_value_that_save_refuses(value, advice, follow, expected):
    assert advice in refusal(reloaded, value)
    assert plain(reloaded(follow(value))) == plain(expected)


@pytest.mark.parametrize(
    ("value", "advice", "follow", "name"),
    [
        (Net(), "its .state_dict()", Net.state_dict, "x.w"),
        (types.MappingProxyType({"w": W}), "dict() of it", dict, "x.w"),
        (Rows([W]), "list() of it", list, "x.0"),
        (ArrayLike(), "lazy.from_array() of it", lazy.from_array, "x"),
        (types.SimpleNamespace(w=W), "a dict of what it holds", vars, "x.w"),
    ],
)
def test_a_value_that_convert_cannot_see_into(tmp_path, value, advice, follow, name):
    target = tmp_path / "a.safetensors"
    assert advice in refusal(ptfmt.convert, {"x": value, "b": W}, target)
    ptfmt.convert({"x": follow(value), "b": W}, target)
    assert plain(ptfmt.load(target)[name]) == plain(W)


def keywords_in(message):
    """The arguments that a message spells out in full, such as `whole_storages=True`."""
    found = re.findall(r"(?<![\w(])(\w+)=(True|False|'[^']*'|\[[^]]*\])", message)
    return [{name: eval(text)} for name, text in found]


def test_allowing_what_save_names():
    value = ptfmt.load(NAMESPACE)
    allowing = keywords_in(refusal(reloaded, value))
    assert allowing
    for options in allowing:
        assert reloaded(value, **options)["name"] == "run"


@pytest.mark.parametrize(
    "value",
    [ptfmt.empty(3, "float32"), ptfmt.open(case("meta/storage").read_bytes()).tree],
    ids=["reserved", "meta storage"],
)
def test_saving_what_has_no_data(value):
    (options,) = keywords_in(refusal(reloaded, value))
    ptfmt.save(value, io.BytesIO(), **options)


def test_saving_views_that_cross():
    grid = ramp(4, 5)
    row = view(grid, (5,), (1,))
    views = [row, view(grid, (4,), (5,), storage=row.storage)]
    (options,) = keywords_in(refusal(reloaded, views))
    expected = [plain(grid[0]), plain(grid[:, 0])]
    assert list(map(plain, reloaded(views, **options))) == expected
    assert list(map(plain, reloaded([views[0], views[1].numpy().copy()]))) == expected


@pytest.mark.parametrize("mend", [{"requires_grad": False}, {"is_parameter": True}])
def test_a_complex_tensor_that_torch_could_not_load(mend):
    values = np.ones(1, np.complex64)
    x = ptfmt.SparseTensor(([0, 1], [0]), values, (1, 1), "sparse_csr", requires_grad=True)
    ((name, value),) = mend.items()
    assert f".{name} to {value}" in refusal(reloaded, x)
    setattr(x, name, value)
    assert reloaded(x).to_dense().tolist() == [[1]]


def test_stale_bounds_of_a_jagged_tensor():
    x = ptfmt.JaggedTensor(ramp(4), [0, 2, 4], min_seqlen=2, max_seqlen=2)
    x.offsets = np.array([0, 1, 4])
    assert "set those to None" in refusal(reloaded, x)
    x.min_seqlen = x.max_seqlen = None
    assert list(map(len, reloaded(x).unbind())) == [1, 3]


def test_arrays_that_are_ragged_along_two_axes():
    arrays = [ramp(1, 2), ramp(2, 3)]
    assert "ptfmt.NestedTensor" in refusal(ptfmt.JaggedTensor.from_arrays, arrays)
    items = reloaded(ptfmt.NestedTensor.from_arrays(arrays)).unbind()
    assert list(map(plain, items)) == list(map(plain, arrays))


def test_a_name_for_another_format(tmp_path):
    target = tmp_path / "a.safetensors"
    assert "use ptfmt.convert" in refusal(ptfmt.save, {"w": W}, target)
    ptfmt.convert({"w": W}, target)
    assert plain(ptfmt.load(target)["w"]) == plain(W)


def test_replacing_the_source(tmp_path):
    path = tmp_path / "a.pt"
    path.write_bytes(MODEL)
    (options,) = keywords_in(refusal(ptfmt.convert, path, path, exclude="b"))
    ptfmt.convert(path, path, exclude="b", **options)
    assert list(ptfmt.load(path)) == ["w"]


@pytest.mark.parametrize(
    "name",
    ["sparse/coo", "sparse/csr", "quantized/qint8", "nested/jagged", "objects/dtensor_shard"],
)
def test_the_members_that_stand_for_a_tensor_that_is_not_dense(name):
    x = ptfmt.open(case(name).read_bytes())["x"]
    members = re.findall(r"(?<= )\.(\w+)(\(\w*\))?", refusal(np.asarray, x))
    assert members
    for member, call in members:
        found = getattr(x, member)
        if call:
            found = found(0) if call == "(fill)" else found()
        assert np.asarray(found[0]).size


def test_the_bits_of_a_dtype_that_numpy_lacks():
    data = case("dtypes/bits8").read_bytes()
    assert ".raw()" in refusal(ptfmt.open(data)["x"].numpy)
    assert ptfmt.open(data)["x"].raw().tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("text", ["i8", "u8", "cfloat"])
def test_the_dtypes_offered_for_one_that_is_ambiguous(text):
    offered = re.findall(r"'(\w+)'", refusal(ptfmt.DType, text))[1:]
    assert [ptfmt.DType(name).name for name in offered] == offered != []


def test_a_field_that_has_the_name_of_an_attribute():
    obj = ptfmt.load(NAMESPACE)
    spellings = re.search("write (.*) for the field, or (.*) for", refusal(getattr, obj, "name"))
    assert [eval(text, {"obj": obj, "ptfmt": ptfmt}) for text in spellings.groups()] == [
        "run",
        "argparse.Namespace",
    ]
    setter = re.search(", or (.*) for the other", refusal(setattr, obj, "state", {}))[1]
    eval(setter, {"obj": obj, "ptfmt": ptfmt, "value": {"lr": 1}})
    assert obj.lr == 1


def test_loading_what_weights_only_refuses():
    assert "without that argument" in refusal(ptfmt.load, NAMESPACE, weights_only=True)
    assert ptfmt.load(NAMESPACE)["name"] == "run"


def test_pickling_a_tensor_of_a_file(tmp_path):
    (tmp_path / "a.pt").write_bytes(MODEL)
    with ptfmt.open(tmp_path / "a.pt") as ck:
        (options,) = keywords_in(refusal(pickle.dumps, ck["w"]))
    with ptfmt.open(tmp_path / "a.pt", **options) as ck:
        assert plain(pickle.loads(pickle.dumps(ck["w"])).numpy()) == plain(STATE["w"])


def test_changing_a_tensor_of_a_file():
    w = ptfmt.open(MODEL)["w"]
    assert "save a changed copy" in refusal(w.__setitem__, 0, 9)
    changed = w.numpy().copy()
    changed[0] = 9
    assert plain(reloaded(changed)) == [[9, 9, 9], [4, 5, 6]]


def test_reading_past_a_wrong_checksum():
    damaged = MODEL.replace(STATE["w"].tobytes(), bytes(STATE["w"].nbytes))
    (options,) = keywords_in(refusal(ptfmt.load, damaged))
    assert not ptfmt.load(damaged, **options)["w"].any()


def test_a_file_object_at_its_end():
    file = io.BytesIO()
    ptfmt.save({"w": W}, file)
    assert "seek(0)" in refusal(ptfmt.load, file)
    file.seek(0)
    assert plain(ptfmt.load(file)["w"]) == plain(W)


def test_the_sides_of_a_diff():
    a, b = {"m": {"w": W}}, {"m": {"w": W}, "w": W}
    both, first = keywords_in(refusal(ptfmt.diff, a, b, key="m"))
    assert ptfmt.diff(a, b, key="m", **both).same
    assert not ptfmt.diff(a, b, key="m", **first).same


def test_a_diff_of_masked_arrays():
    a, b = (np.ma.array(["a", "b"], mask=[0, hidden]) for hidden in (0, 1))
    (options,) = keywords_in(refusal(ptfmt.diff, {"x": a}, {"x": b}, values=True))
    assert not ptfmt.diff({"x": a.tolist()}, {"x": b.tolist()}, **options).same


def test_the_operands_of_lazy():
    assert "lazy.from_array" in refusal(lazy.transpose, ArrayLike())
    wrapped = lazy.from_array(ArrayLike())
    assert "concatenate slices" in refusal(lazy.index, wrapped, [1, 0])
    rows = lazy.concatenate([lazy.index(wrapped, slice(n, n + 1)) for n in (1, 0)])
    assert plain(rows.numpy()) == plain(W[[1, 0]])


@pytest.mark.parametrize("sample", SAMPLES)
def test_raising_each_limit_that_is_named_opens_the_file(sample):
    defaults = dataclasses.asdict(ptfmt.Limits())
    limits = dict.fromkeys(defaults, 0)
    while True:
        try:
            assert ptfmt.load(SAMPLES[sample], limits=ptfmt.Limits(**limits))
            break
        except ptfmt.LimitError as error:
            field = re.search(r"limits=ptfmt\.Limits\((\w+)=", error.cause)[1]
        assert not limits[field], f"{field} was raised already"
        limits[field] = defaults[field]
    assert any(limits.values())
