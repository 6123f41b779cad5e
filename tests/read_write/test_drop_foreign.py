"""`save(drop_foreign=True)`: live objects become the plain data that the manual's table gives."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import io
import pickle
import random
import threading
import types
import typing
from pathlib import PurePosixPath

import numpy as np
import pytest

import ptfmt
from tests.support.saving import saved, torch_loaded, torch_saved


class Wary:
    __slots__ = ()

    def __reduce_ex__(self, protocol):
        raise AssertionError("it was called")

    __reduce__ = __getstate__ = __reduce_ex__


@dataclasses.dataclass
class Config(Wary):
    depth: int
    inner: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted(Wary):
    rate: float


class Mode(enum.Enum):
    FAST = "fast"
    PAIR = (1, 2)
    MANY = [3]  # noqa: RUF012


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


class Version(str):
    def __str__(self):
        return "not its value"


class Single(typing.NamedTuple):
    only: str


class Tagged(dict):
    pass


Point = collections.namedtuple("Point", "x y")

CASES = [
    (argparse.Namespace(lr=0.1, name="a", state=None), {"lr": 0.1, "name": "a", "state": None}),
    (argparse.Namespace(), {}),
    (types.SimpleNamespace(out=PurePosixPath("a/b")), {"out": "a/b"}),
    (Config(2, Config(3, [Mode.FAST])), {"depth": 2, "inner": {"depth": 3, "inner": ["fast"]}}),
    (Slotted(0.5), {"rate": 0.5}),
    ([Mode.PAIR, Mode.MANY, Level.LOW | Level.HIGH], [(1, 2), [3], 3]),
    ({Mode.FAST: 1, PurePosixPath("p"): 2, Point(1, 2): 3}, {"fast": 1, "p": 2, (1, 2): 3}),
    ({Mode.FAST}, {"fast"}),
    ([Version("2.13"), decimal.Decimal("1.5")], ["2.13", "1.5"]),
    ([Point(1, Mode.FAST), Single("a")], [(1, "fast"), ("a",)]),
    ([collections.deque([1, Mode.FAST], maxlen=5), collections.deque()], [[1, "fast"], []]),
    ([collections.defaultdict(list, a=[1]), Tagged(b=2), Tagged()], [{"a": [1]}, {"b": 2}, {}]),
    (collections.UserDict(a=1), {"a": 1}),
    (frozenset([1]), {1}),
    ([argparse.Namespace, max], ["argparse.Namespace", "builtins.max"]),
    (np.array([["cat", "dog"]]), [["cat", "dog"]]),
    (np.array([b"cat"]), [b"cat"]),
    (np.array([Mode.FAST, None]), ["fast", None]),
    (io.BytesIO(b"abc"), b"abc"),
    ([np.float32(1.5), ptfmt.Size([2]), 1 << 100], [1.5, ptfmt.Size([2]), 1 << 100]),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("live", "plain"), CASES)
def test_plain_forms(live, plain):
    loaded = ptfmt.load(saved({"v": live}, drop_foreign=True), weights_only=True)
    assert repr(loaded) == repr({"v": plain})


@pytest.mark.parametrize(
    "value",
    [
        *(argparse.Namespace(), Config(1), PurePosixPath("a"), Mode.FAST, Point(1, 2)),
        *(Version("1"), collections.deque(), frozenset(), np.array(["a"]), ptfmt.Opaque("a.B")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_refusal_names_the_option(value):
    with pytest.raises(ptfmt.UnsupportedError, match=r"obj\['v'\].*drop_foreign=True"):
        saved({"v": value})


def test_plain_data_keeps_its_bytes_and_nothing_is_changed():
    array, config = np.ones(3), Config(1, Mode.FAST)
    obj = collections.OrderedDict(a=array, b=[array, (1, "x"), {2}], c=collections.Counter("ab"))
    assert saved(obj, drop_foreign=True) == saved(obj)
    obj["config"] = config
    assert ptfmt.plan(obj, drop_foreign=True).size == len(saved(obj, drop_foreign=True))
    assert obj["config"] is config and config.inner is Mode.FAST


def test_arrays_in_objects_are_kept_with_their_ties_and_cycles_end():
    array, tagged, loop = np.arange(3), Tagged(a=1), Config(1)
    tagged.extra, loop.inner = array, loop
    loaded = ptfmt.load(saved([Config(1, Point(array, 2)), tagged, loop], drop_foreign=True))
    assert loaded[0]["inner"][0] is loaded[1]["extra"]
    assert (loaded[1]["extra"].tolist(), loaded[1]["a"]) == ([0, 1, 2], 1)
    assert loaded[2]["inner"] is loaded[2]


@pytest.mark.parametrize(
    "value", [datetime.date(2020, 1, 1), random.Random(0), threading.Lock(), np, range(3)], ids=type
)
def test_what_has_no_plain_form_is_left_out_and_named(value):
    with pytest.warns(UserWarning, match="left out.*'config.inner'") as warned:
        data = saved({"config": Config(1, value)}, drop_foreign=True)
    assert ptfmt.load(data) == {"config": {"depth": 1}}
    assert warned[0].filename.endswith("saving.py")


def test_no_array_is_lost():
    version = Version("1")
    version.table = np.ones(2)
    hidden = types.MappingProxyType({"w": np.ones(2)})
    for value in (hidden, version, np.zeros(2, "f4, f4")):
        with pytest.raises(ptfmt.UnsupportedError, match=r"'v'.*would be lost"):
            saved({"v": value}, drop_foreign=True)


def test_only_a_files_own_objects_can_be_allowed():
    from_file = ptfmt.load(pickle.dumps(argparse.Namespace(a=1)))
    obj = [from_file, argparse.Namespace(a=2)]
    kept, live = ptfmt.load(saved(obj, drop_foreign=True, allow_globals=["argparse.Namespace"]))
    assert (kept.name, kept.a, live) == ("argparse.Namespace", 1, {"a": 2})
    assert ptfmt.load(saved(obj, drop_foreign=True)) == [{"a": 1}, {"a": 2}]


def test_repack_keeps_class_labels(cli, tmp_path):
    labels = np.array(["cat", "dog"])
    run = {"w": np.ones(2), "labels": labels, "again": labels, "one": np.array("a")}
    run["none"] = np.empty((1 << 30, 0), "U1")
    (tmp_path / "run.pkl").write_bytes(pickle.dumps(run))
    cli("repack", "run.pkl", "plain.pt", "--drop-foreign")
    plain = ptfmt.load("plain.pt", weights_only=True)
    assert (plain["labels"], plain["one"], plain["none"]) == (["cat", "dog"], "a", [])
    assert plain["again"] is plain["labels"]


@pytest.mark.needs("omegaconf")
def test_omegaconf():
    from omegaconf import OmegaConf

    plain = {"model": {"widths": [1, 2], "name": "${root}", "head": None}, "root": "x"}
    assert ptfmt.load(saved(OmegaConf.create(plain), drop_foreign=True)) == plain


@pytest.mark.torch
def test_torch_loads_it_with_weights_only(torch):
    model, marked = torch.nn.Linear(2, 1), torch.ones(2)
    marked.source = PurePosixPath("a")
    obj = {"version": torch.__version__, "config": Config(torch.bfloat16, marked), "model": model}
    loaded = torch_loaded(torch, obj, drop_foreign=True)
    assert (type(loaded["version"]), loaded["version"]) == (str, "".join(torch.__version__))
    assert loaded["config"]["depth"] is torch.bfloat16
    assert loaded["config"]["inner"].source == "a"
    assert torch.equal(loaded["model"]["weight"], model.weight)
    assert saved(model.state_dict(), drop_foreign=True) == torch_saved(torch, model.state_dict())


def test_a_config_with_an_array_is_kept_under_each_of_its_names():
    args = argparse.Namespace(class_weights=np.ones(2), lr=1)
    found = ptfmt.load(saved({"args": args, "more": {"args": args}}, drop_foreign=True))
    np.testing.assert_equal(found["more"]["args"], {"class_weights": [1, 1], "lr": 1})
    assert found["args"] is found["more"]["args"]


def test_the_numbers_of_pythons_own_array_are_not_lost():
    with pytest.raises(ptfmt.UnsupportedError, match="would be lost"):
        saved({"a": array.array("f", [1])}, drop_foreign=True)


@pytest.mark.torch
def test_a_modules_extra_state_is_not_lost(torch):
    class Counting(torch.nn.Linear):
        def get_extra_state(self):
            return 1

    with pytest.raises(ptfmt.UnsupportedError, match=r"extra state.*state_dict"):
        saved({"model": torch.nn.Sequential(Counting(1, 1))}, drop_foreign=True)
