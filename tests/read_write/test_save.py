"""`save`, in the respects that need no torch."""

import argparse
import collections
import hashlib
import io
import pathlib
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from ptfmt._io.crc import join_crcs
from tests.support.arrays import ml_cases, ml_type, random_array, same_bits
from tests.support.memory import traced
from tests.support.saving import saved
from tests.support.strategies import FULL_MEMO


def test_the_smallest_file_is_torchs():
    digest = "fc9199fc7b9f184be381d187e6d579b26ef77a4a495d99d9ba7b1ccd81beec01"
    assert hashlib.sha256(saved(None)).hexdigest() == digest


@pytest.mark.parametrize(
    ("count", "from_torch"),
    [
        (1, b"15728199511854643026"),
        (3, b"08494888479650487350"),
        (9, b"01977860353369201443"),
        (100, b"09159737005121336556"),
    ],
)
def test_names_half_of_the_id(count, from_torch):
    archive = zipfile.ZipFile(io.BytesIO(saved([np.ones(1) for _ in range(count)])))
    assert archive.testzip() is None
    assert archive.read("archive/.data/serialization_id")[:20] == from_torch


@given(st.lists(st.binary(max_size=300), max_size=5))
def test_joined_crcs(parts):
    assert join_crcs((zlib.crc32(p), len(p)) for p in parts) == zlib.crc32(b"".join(parts))


class Keeper:
    """Has only `write`, returns nothing, and keeps what it is given."""

    def __init__(self):
        self.parts = []

    def write(self, data):
        self.parts.append(data)


def test_every_kind_of_output_gets_the_same_bytes(tmp_path):
    big = random_array((3000, 2000), "int16")
    obj = {"small": np.arange(3), "big": big, "strided": big[::-1, ::2], "last": np.ones(2)}
    keeper, path = Keeper(), tmp_path / "archive.pt"
    layout = ptfmt.save(obj, path)
    ptfmt.save(obj, keeper)
    with (tmp_path / "appended").open("wb") as file:
        file.write(b"junk")
        ptfmt.save(obj, file)
    assert path.read_bytes() == b"".join(keeper.parts) == saved(obj)
    assert path.read_bytes() == (tmp_path / "appended").read_bytes()[4:]
    assert layout.size == path.stat().st_size
    assert zipfile.ZipFile(path).testzip() is None
    assert all(map(same_bits, ptfmt.load(path).values(), obj.values()))


def test_arrays_are_not_copied_whole(tmp_path):
    big = np.ones((4000, 4000), np.float32)
    with traced() as memory:
        ptfmt.save([big, big.T, big[:, ::2]], tmp_path / "a.pt")
        ptfmt.save(ptfmt.open(tmp_path / "a.pt").tree, tmp_path / "b.pt")
    assert memory.peak < big.nbytes // 8


@pytest.mark.parametrize("start", [[], FULL_MEMO])
def test_only_equal_arrays_are_tied(start):
    a = np.arange(4.0).reshape(2, 2).copy()
    same = [a, a.view(), ptfmt.tensor(a, parameter=True), a[:]]
    different = [a.T, a.view(np.int64), a[:1], a.copy(), ptfmt.tensor(a, device="cuda:0")]
    places = ptfmt.plan([start, np.ones(1), *same, *different]).tensors.values()
    assert [place.record[5:] for place in places] == list("0111123456")


def test_tensor_keeps_what_an_array_cannot():
    wrapped = ptfmt.tensor(
        np.ones(2, ml_type("bfloat16")), device="cuda:1", requires_grad=True, attrs={"tag": "x"}
    )
    lazy = ptfmt.open(saved(wrapped))[""]
    assert (lazy.device, lazy.requires_grad, lazy.attrs) == ("cuda:1", True, {"tag": "x"})
    assert repr(lazy) == "<Tensor bfloat16 (2,), cuda:1, requires_grad>"


def tuple_cycle():
    entered_at_a_tuple = ([],)
    entered_at_a_tuple[0].append(entered_at_a_tuple)
    return entered_at_a_tuple


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (argparse.Namespace(), "argparse.Namespace"),
        (collections.defaultdict(list), r"dict\(\)"),
        (collections.namedtuple("Pair", "a")(1), r"tuple\(\)"),
        (frozenset([1]), r"allow_globals=\['builtins.frozenset'\]"),
        (range(3), "builtins.range"),
        (pathlib.PurePosixPath("a"), r"str\(\)"),
        (np.float32, "ptfmt.DType"),
        (2**2039, "2040 bits"),
        (np.array(["a"]), "no dtype"),
        (np.array([None]), "no dtype"),
        (np.zeros(1, "f4,f4"), "no dtype"),
        *ml_cases(lambda ml: [(np.zeros(1, t), "no dtype") for t in (ml.int4, ml.float8_e4m3)]),
        (np.datetime64("2020"), "no dtype"),
        (np.ma.array([1.0], mask=[True]), "mask"),
        (ptfmt.empty(3, "int8"), "reserved"),
        (tuple_cycle(), "contains itself"),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("start", [[], [FULL_MEMO, np.ones(3, np.int8)]], ids=["early", "late"])
def test_a_refusal_names_the_place_and_writes_nothing(tmp_path, start, value, advice):
    obj = {"start": start, "config": [0, {"bad": value}]}
    path, keeper = tmp_path / "a.pt", Keeper()
    path.write_bytes(b"old")
    for f in (path, keeper):
        with pytest.raises(ptfmt.Error, match=rf"obj\['config'\]\[1\]\['bad'\]: .*{advice}"):
            ptfmt.save(obj, f)
    assert (path.read_bytes(), list(tmp_path.iterdir()), keeper.parts) == (b"old", [path], [])


def test_allowed_builtins_come_back():
    obj = [frozenset([1, 2]), range(1, 9, 2), slice(None, 3), ...]
    names = [f"builtins.{name}" for name in ("frozenset", "range", "slice", "Ellipsis")]
    assert ptfmt.load(saved(obj, allow_globals=names)) == obj


def test_one_storage_cannot_have_two_typed_dtypes():
    storage = ptfmt.Storage.from_array(np.ones(4, np.float32))
    views = [ptfmt.Tensor.from_storage(storage, name, 4) for name in ("float32", "int32")]
    with pytest.raises(ptfmt.UnsupportedError, match=r"obj\[1\].*float32.*int32"):
        saved(views)


@pytest.mark.parametrize("dtype", ["float", "int", float, "f4", None, np.floating])
def test_unclear_dtypes_are_refused(dtype):
    with pytest.raises(ptfmt.UnsupportedError, match="dtype"):
        ptfmt.empty(1, dtype)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "torch.bfloat16", *ml_cases(lambda ml: [ml.bfloat16])]
)
def test_ways_to_give_a_dtype(dtype):
    assert ptfmt.empty(1, dtype).dtype == ml_type("bfloat16")


@pytest.mark.parametrize("name", ["", "a/b", "a\\b", "x" * 500, 3])
def test_bad_top_folders(name):
    with pytest.raises(ptfmt.UnsupportedError, match="name must be"):
        saved(None, name=name)


def test_misplaced_arguments_are_named(tmp_path):
    path, obj = tmp_path / "a.pt", {"w": np.ones(2)}
    with pytest.raises(ptfmt.UnsupportedError, match="object comes first"):
        ptfmt.save(path, obj)
    with pytest.raises(ptfmt.UnsupportedError, match="allow_globals takes"):
        ptfmt.save(obj, path, allow_globals=True)
    with pytest.raises(ptfmt.UnsupportedError, match="progress must be a function"):
        ptfmt.save(obj, path, progress=True)
    with pytest.raises(ptfmt.UnsupportedError, match="progress must be a function"):
        ptfmt.load(saved(obj), progress=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_index_that_torch_could_not_load_is_dropped_from_the_device(device):
    array = np.ones(2)
    indexed, plain = (ptfmt.tensor(array, device=tag) for tag in (f"{device}:0", device))
    assert saved(indexed) == saved(plain)


@pytest.mark.torch
def test_torchs_other_objects_are_refused_with_what_to_use_instead(torch):
    advice = [
        (torch.nn.Linear(1, 1), r"state_dict\(\)"),
        (torch.optim.lr_scheduler.StepLR.__new__(torch.optim.lr_scheduler.StepLR), "state_dict"),
        (torch.__version__, r"str\(\)"),
    ]
    for value, words in advice:
        with pytest.raises(ptfmt.UnsupportedError, match=words):
            saved([value])


def test_a_limit_on_saving_advises_no_argument_that_save_lacks():
    deep = []
    for _ in range(600):
        deep = [deep]
    with pytest.raises(ptfmt.LimitError, match=r"depth of nesting[^;]*; nest the containers less"):
        saved(deep)
