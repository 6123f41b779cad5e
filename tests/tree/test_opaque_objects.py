"""Objects of foreign classes, as Python's own pickler writes them."""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import functools
import io
import pathlib
import pickle
import sys
import types
import zipfile

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import ramp, same
from tests.support.cases import VALID_CASES
from tests.support.pickles import built, call, dumps, name, new, old_string, record
from tests.support.saving import saved, torch_saved

PROTOCOLS = range(6)
Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    TRAIN = "train"
    TEST = "test"


class Table(dict):
    pass


class Row(list):
    pass


class Text(str):
    pass


class EasyDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


@dataclasses.dataclass(slots=True)
class Slotted:
    depth: int


class Outer:
    class Inner:
        pass


def through(value, protocol=2):
    return ptfmt.load(pickle.dumps({"v": value}, protocol))["v"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_namespace_reads_as_attributes_and_as_a_mapping(protocol):
    args = through(argparse.Namespace(lr=0.5, run="a", sizes=[1]), protocol)
    assert (args.name, args.lr, args["run"], args.sizes) == ("argparse.Namespace", 0.5, "a", [1])
    assert dict(args) == args.to_plain() == {"lr": 0.5, "run": "a", "sizes": [1]}
    assert ("lr" in args, "beta" in args, args.get("beta", 9), len(args)) == (True, False, 9, 3)
    assert "lr" in dir(args)
    with pytest.raises(AttributeError, match=r"argparse\.Namespace has no attribute 'beta'"):
        args.beta  # noqa: B018


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (Mode.TEST, "test"),
        (Point(1, 2.5), (1, 2.5)),
        (Table(a=Row([1, Mode.TRAIN])), {"a": [1, "train"]}),
        (Table({Mode.TRAIN: 1, Mode.TEST: Table}), {"train": 1, "test": f"{__name__}.Table"}),
        (Table(), {}),
        (Text("words"), "words"),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.defaultdict(list), {}),
        (collections.deque([1, 2], 5), [1, 2]),
        (collections.deque(maxlen=5), []),
        (collections.UserDict(a=1), {"a": 1}),
        (types.SimpleNamespace(a=(Point(0, 1),)), {"a": [(0, 1)]}),
        (pathlib.PurePosixPath("/runs/a"), "/runs/a"),
        (pathlib.PureWindowsPath("C:/runs/a"), "C:\\runs\\a"),
    ],
)
def test_plain_reading(value, plain, protocol):
    assert through(value, protocol).to_plain() == plain


OWN_NAMES = ["name", "args", "kwargs", "state", "list_items", "dict_items", "to_plain"]
OWN_NAMES += ["keys", "values", "items", "get"]


@pytest.mark.parametrize("make", [argparse.Namespace, Table, EasyDict])
@pytest.mark.parametrize("field", OWN_NAMES)
def test_a_field_with_the_name_of_an_attribute_is_not_guessed_at(make, field):
    if make is EasyDict and field == "items":
        pytest.skip("Python cannot pickle it")
    loaded = through(make(**{field: 7}))
    both_spellings = rf"obj\['{field}'\].* ptfmt\.Opaque\.{field}\(obj\)"
    for probe in (getattr, hasattr, lambda *pair: getattr(*pair, None)):
        with pytest.raises(ptfmt.UnsupportedError, match=both_spellings):
            probe(loaded, field)
    with pytest.raises(ptfmt.UnsupportedError, match=rf"obj\['{field}'\]"):
        setattr(loaded, field, 8)
    assert loaded[field] == 7
    assert ptfmt.Opaque.name(loaded) == f"{make.__module__}.{make.__name__}"
    assert ptfmt.Opaque.to_plain(loaded) == dict(ptfmt.Opaque.items(loaded)) == {field: 7}


def test_a_state_is_assigned_past_a_field_of_that_name():
    args = through(argparse.Namespace(state="done"))
    assert ptfmt.Opaque.state(args) == {"state": "done"}
    ptfmt.Opaque.state.set(args, {"lr": 1})
    assert (args.lr, args.state) == (1, {"lr": 1})


@pytest.mark.parametrize(
    "command",
    [
        "ls m.pkl",
        "info m.pkl",
        "show m.pkl --json",
        "show m.pkl args",
        "stats m.pkl --nonfinite",
        "diff m.pkl m.pkl --values",
        "convert m.pkl o.safetensors",
        "repack m.pkl o.pt --drop-foreign",
        "repack m.pkl o.pt --allow-global *",
    ],
)
def test_ptfmt_itself_is_not_misled_by_such_fields(cli, command):
    fields = dict.fromkeys(OWN_NAMES, 7) | {"w": ramp(2)}
    table = Table(fields)
    table.note = "a state that is set after the items"
    tree = {"args": argparse.Namespace(**fields), "table": table}
    pathlib.Path("m.pkl").write_bytes(pickle.dumps(tree, 2))
    assert "every Opaque" not in cli(*command.split()).err


def test_slots_read_like_other_fields():
    assert through(Slotted(3)).depth == 3


def test_what_has_no_plain_reading_stays_opaque():
    plain = through(Table(when=datetime.date(2020, 1, 2))).to_plain()
    assert plain["when"].name == "datetime.date"


def test_keys_that_would_merge_stay_apart():
    assert sorted(through(Table({Mode.TEST: 1, "test": 2})).to_plain().values()) == [1, 2]


def test_containers_iterate_and_index():
    row, point, table = through([Row("abc"), Point(4, 5), Table(a=1)])
    assert (list(row), row[-1], row[1:], "b" in row) == (list("abc"), "c", ["b", "c"], True)
    assert tuple(point) == (4, 5)
    assert (list(table.items()), table.a) == ([("a", 1)], 1)
    assert through(Table())


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_nested_class_has_its_whole_name(protocol):
    assert through(Outer.Inner(), protocol).name == f"{__name__}.Outer.Inner"


def test_cycles_survive_a_plain_reading_and_a_copy():
    parent = argparse.Namespace(weights=ramp(2))
    parent.child = argparse.Namespace(parent=parent)
    loaded = through(parent)
    plain = loaded.to_plain()
    assert plain["child"]["parent"] is plain
    for twin in (copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert twin.child.parent is twin
        assert same(twin.weights, ramp(2))


def test_the_repr_is_short_and_inert():
    shown = repr(through(Table({f"\x1b[2J{n}": n for n in range(1000)})))
    assert shown.isprintable()
    assert len(shown) < 200


def test_nothing_is_imported():
    assert ptfmt.load(dumps(record("this.Zen", a=1))).a == 1
    assert "this" not in sys.modules


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_weights_only_refuses_by_name(protocol):
    with pytest.raises(ptfmt.UnsupportedError, match=r"argparse\.Namespace"):
        ptfmt.load(pickle.dumps([argparse.Namespace()], protocol), weights_only=True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_harmless_builtins_are_rebuilt_and_can_be_saved_again(protocol):
    values = [frozenset({1, "a"}), range(1, 9, 2), slice(np.int64(1), None), ..., b"", bytearray(2)]
    with ptfmt.open(pickle.dumps(values, protocol), weights_only=True) as checkpoint:
        assert checkpoint.tree == values
        names = checkpoint.foreign_globals
        assert names == [f"builtins.{name}" for name in ("Ellipsis", "frozenset", "range", "slice")]
        assert ptfmt.load(saved(checkpoint.tree, allow_globals=names)) == values


def test_python_2_strings_are_text_unless_they_cannot_be():
    pairs = [[old_string("é".encode()), old_string(b"\xff\x00")]]
    assert ptfmt.load(dumps(call("collections.OrderedDict", pairs))) == {"é": b"\xff\x00"}


@pytest.mark.needs("omegaconf")
def test_an_omegaconf_config():
    from omegaconf import OmegaConf

    plain = {"model": {"depth": 3, "sizes": [1, {"k": None}]}, "out": "${model.depth}", "x": "???"}
    config = through(OmegaConf.create(plain))
    assert (config.model.depth, config["model"].sizes[1].k, config.out) == (3, None, plain["out"])
    assert list(config.model.sizes)[0] == 1  # noqa: RUF015
    assert dict(config.model.sizes[1]) == {"k": None}
    assert config.to_plain() == plain


def test_a_config_in_the_shape_that_omegaconf_pickles():
    leaf = record("omegaconf.nodes.AnyNode", _val=[0.5], _parent=None)
    absent = record("omegaconf.dictconfig.DictConfig", _content=None)
    config = ptfmt.load(
        dumps(record("omegaconf.dictconfig.DictConfig", _content={"a": leaf, "b": absent}))
    )
    assert (config.a, config.b, config.to_plain()) == ([0.5], None, {"a": [0.5], "b": None})


def test_a_module_gives_its_parameters_as_attributes():
    module = ptfmt.load(VALID_CASES / "objects" / "module.pt")
    assert (module.weight.shape, module.in_features) == ((1, 2), 2)


@pytest.mark.parametrize(
    "case",
    sorted(p.name for p in (VALID_CASES / "objects").glob("[cdelmn]*.pt") if "dill" not in p.name),
)
def test_an_allowed_object_gives_back_its_bytes(case):
    """dill's calls are left out, since they are rebuilt and saved as the values themselves."""
    data = (VALID_CASES / "objects" / case).read_bytes()
    with ptfmt.open(data) as checkpoint:
        if checkpoint.foreign_globals:
            assert saved(checkpoint.tree, allow_globals=checkpoint.foreign_globals) == data
            with pytest.raises(ptfmt.UnsupportedError, match="allow_globals"):
                saved(checkpoint.tree)


def test_a_builder_cannot_be_handed_to_itself():
    again = name("copy_reg._reconstructor")
    with pytest.raises(ptfmt.CorruptError):
        ptfmt.load(dumps([call(again, again, name("__builtin__.tuple"), (again, again, ()))]))


def test_a_state_of_another_shape_is_kept():
    found = ptfmt.load(dumps(built(new("a.B"), ramp(2))))
    assert same(found.state, ramp(2))
    assert found.to_plain() is found


@pytest.mark.torch
class TestBesideTorch:
    def test_a_whole_module_has_the_names_of_its_state_dict(self, torch):
        nn, shared = torch.nn, torch.nn.Linear(2, 2)
        parts = {"a": shared, "rnn": nn.LSTM(2, 2), "b": nn.Sequential(shared, nn.BatchNorm1d(2))}
        model = nn.ModuleDict({**parts, "list": nn.ParameterList([torch.ones(1)])})
        with ptfmt.open(torch_saved(torch, {"model": model})) as checkpoint:
            assert list(checkpoint) == [f"model.{key}" for key in model.state_dict()]
            for key, value in model.state_dict().items():
                assert same(checkpoint[f"model.{key}"], value.numpy())

    @pytest.mark.parametrize("how", ["traced", "compiled"])
    def test_so_has_a_module_that_is_pickled_as_a_call(self, torch, how):
        plain = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        if how == "traced":
            model = torch.fx.symbolic_trace(plain)
        else:
            model = torch.compile(plain, backend="eager")
        data = torch_saved(torch, model)
        with ptfmt.open(data) as checkpoint:
            assert list(checkpoint) == list(model.state_dict())
        for key, value in model.state_dict().items():
            found = functools.reduce(getattr, key.split("."), ptfmt.load(data))
            assert same(found, value.numpy())

    def test_tensors_inside_objects_are_listed_once(self, torch):
        one = torch.ones(1)
        tree = {"e": EasyDict(w=one), "p": Point(0, one), "by": {Mode.TEST: one}}
        with ptfmt.open(torch_saved(torch, tree)) as checkpoint:
            assert list(checkpoint) == ["e.w", "p.1", "by.test"]

    def test_a_training_checkpoint_gives_back_its_bytes(self, torch):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(3, 2)).sum().backward()
        optimizer.step()
        mean = ramp(2, 3).T
        args = argparse.Namespace(
            best=np.float64(0.5),
            flags=[np.True_, np.True_, np.str_("x"), np.dtype(">i2")],
            arrays=[mean, mean, ramp(2, dtype=">f8"), np.array(["a", None]), np.array(["ab"])],
            generators=[np.random.RandomState(1), np.random.default_rng(1)],
            builtins=[frozenset({1}), range(3), slice(2), ...],
            others=[Mode.TRAIN, Outer.Inner(), pathlib.PurePosixPath("a"), Slotted(1), Point(1, 2)],
            more=[datetime.datetime(2020, 1, 2), collections.deque([1]), EasyDict(a=1), Text("t")],
        )
        data = torch_saved(torch, {"args": args, "model": model, "optimizer": optimizer})
        with ptfmt.open(data) as checkpoint:
            assert saved(checkpoint.tree, allow_globals=checkpoint.foreign_globals) == data


def test_an_assignment_to_an_opaque_is_saved():
    objects = [argparse.Namespace(lr=1, name="a"), EasyDict(lr=1), collections.deque([1, 2])]
    with ptfmt.open(pickle.dumps(objects, 2)) as checkpoint:
        args, easy, queue = checkpoint.tree
        args.lr, args.added, args["name"], easy.lr, easy["added"], queue[1] = 2, 3, "b", 4, 5, 6
        data = saved(checkpoint.tree, allow_globals=checkpoint.foreign_globals)
    args, easy, queue = pickle.loads(zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl"))
    assert vars(args) == {"lr": 2, "name": "b", "added": 3}
    assert (easy, easy.lr, list(queue)) == ({"lr": 4, "added": 5}, 4, [1, 6])


def test_an_assignment_that_has_no_place_is_refused():
    args, point, wrapped = ptfmt.load(
        pickle.dumps([argparse.Namespace(name="a"), Point(1, 2), collections.UserDict(a=1)], 2)
    )
    with pytest.raises(ptfmt.UnsupportedError, match="as an item"):
        args.name = "b"
    for opaque in (point, wrapped):
        with pytest.raises(ptfmt.UnsupportedError, match=r"\.state"):
            opaque.a = 2


def test_an_opaque_made_from_a_name_is_a_reference():
    data = saved(ptfmt.Opaque("argparse.Namespace"), allow_globals=["argparse.Namespace"])
    assert b"cargparse\nNamespace\n" in data
    with pytest.raises(ptfmt.UnsupportedError, match="not a name"):
        ptfmt.Opaque("Namespace")
