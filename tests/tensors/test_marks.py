from collections import OrderedDict

import pytest

import ptfmt
from tests.support.arrays import ramp, same_bits
from tests.support.cases import ROOT, case
from tests.support.processes import run_python
from tests.support.saving import saved, saved_again, torch_saved
from tests.support.tensors import array_of, described_x

# The calls are in spec/recipes/objects.py.
MARKS = {
    "dynamic": {0: ("dynamic", None, None)},
    "dynamic_bounds": {0: ("dynamic", 2, 64)},
    "dynamic_2_1": {0: ("dynamic", None, None)},
    "dynamic_2_9": {0: ("dynamic", 2, 64)},
    "maybe_dynamic": {1: ("maybe_dynamic", None, None)},
    "maybe_dynamic_bounds": {1: ("maybe_dynamic", 2, 9)},
    "marked_parameter": {0: ("maybe_dynamic", None, None)},
    "static": {0: ("static", None, None)},
    "static_address": {},
    "unbacked": {0: ("unbacked", None, None)},
    "unbacked_strict": {0: ("unbacked", None, None)},
    "unbacked_bounds": {1: ("unbacked", 1, 9)},
    "mixed": {0: ("dynamic", None, None), 1: ("static", None, None)},
}


@pytest.mark.parametrize("name", MARKS)
def test_marks_are_read_and_decide_nothing(name):
    path = case(f"marks/{name}")
    values = array_of(described_x(path))
    assert same_bits(ptfmt.load(path, weights_only=True)["x"], values)
    with ptfmt.open(path) as ck:
        x = ck["x"]
        assert x.marks == MARKS[name]
        assert (x.shape, x.storage.nbytes, ck.foreign_globals) == (values.shape, values.nbytes, [])
        assert ptfmt.open(saved(ck.tree))["x"].marks == MARKS[name]


@pytest.mark.parametrize("name", MARKS)
def test_stripping_leaves_an_unmarked_tensor(name):
    path = case(f"marks/{name}")
    with ptfmt.open(path) as ck:
        flags = {"parameter": ck["x"].is_parameter, "requires_grad": ck["x"].requires_grad}
        unmarked = ptfmt.tensor(array_of(described_x(path)), **flags)
        assert saved(ptfmt.strip_marks(ck.tree)) == saved({"x": unmarked})


def test_stripping_reaches_everywhere_and_keeps_other_attributes():
    def marked():
        return ptfmt.tensor(ramp(2), attrs={"_dynamo_static_indices": {0}, "role": "input"})

    wrapper = ptfmt.WrapperTensor("example.Scaled", 2, "float32", attrs={"inner": marked()})
    tree = [wrapper, {marked(): (marked(),)}, ptfmt.JaggedTensor(marked(), [0, 2]), ramp(1)]
    assert b"_dynamo" not in saved(ptfmt.strip_marks(tree), allow_globals=["example.Scaled"])
    assert tree[2].values.attrs == wrapper.attrs["inner"].attrs == {"role": "input"}


def test_dynamic_shapes_keeps_the_structure():
    def x(name):
        return ptfmt.open(case(name).read_bytes())["x"]

    tree = OrderedDict(
        args=(x("marks/mixed"), [x("marks/maybe_dynamic"), 3]),
        unbacked=x("marks/unbacked_strict"),
        static=x("marks/static"),
        jagged=x("nested/jagged"),
        array=ramp(2),
        scalar=ramp(),
    )
    spec = ptfmt.dynamic_shapes(tree)
    assert type(spec) is OrderedDict
    assert spec == {
        "args": ({0: "auto", 1: "static"}, [{0: "static", 1: "auto"}, 3]),
        "unbacked": {0: "auto", 1: "static"},
        "static": {0: "static", 1: "static"},
        "jagged": {0: "static", 1: "auto", 2: "static"},
        "array": {0: "static"},
        "scalar": {},
    }
    assert isinstance(tree["args"][1][0], ptfmt.Tensor)
    assert ptfmt.dynamic_shapes(tree["unbacked"]) == spec["unbacked"]


def test_both_calls_take_a_checkpoint():
    with ptfmt.open(case("marks/dynamic")) as ck:
        assert ptfmt.dynamic_shapes(ck) == {"x": {0: "auto", 1: "static"}}
        assert ptfmt.dynamic_shapes(ptfmt.strip_marks(ck)) == {"x": {0: "static", 1: "static"}}


def test_senseless_marks_are_no_error():
    attrs = {
        "_dynamo_dynamic_indices": {-1, 2, "0", None},
        "_dynamo_dynamic_range": [7, None],
        "_dynamo_static_indices": 0,
        "_dynamo_unbacked_bounds": {0: "big", 1: (None,)},
    }
    x = ptfmt.open(saved(ptfmt.tensor(ramp(2, 2), attrs=attrs))).tree
    assert x.marks == {1: ("dynamic", None, None)}
    assert repr(x) == "<Tensor float32 (2, 2), dim 1 dynamic>"


@pytest.mark.torch
def test_every_option_of_torchs_marks(torch):
    from torch._dynamo import decorators

    theirs = torch.from_numpy(ramp(4, 4, 4, 4))
    bare = torch_saved(torch, theirs)
    decorators.mark_static(theirs)
    decorators.mark_dynamic(theirs, 0, min=2, max=64, hint_override=8)
    decorators.mark_dynamic(theirs, 0, min=3, max=99)
    decorators.maybe_mark_dynamic(theirs, 1)
    decorators.mark_unbacked(theirs, 2, shape_id="batch", max=7)
    decorators.mark_static_address(theirs, guard=True)
    data = torch_saved(torch, theirs)
    assert saved_again(data) == data
    ours = ptfmt.open(data).tree
    assert list(ours.marks.values()) == [
        ("dynamic", 3, 64),
        ("maybe_dynamic", None, None),
        ("unbacked", None, 7),
        ("static", None, None),
    ]
    assert saved(ptfmt.strip_marks(ours)) == bare


@pytest.mark.torch
def test_the_example_exports_with_the_marked_dimensions(tmp_path):
    output = run_python(ROOT / "examples" / "export_with_marks.py", cwd=tmp_path)
    assert output.splitlines() == [
        "marks: ({0: 'auto', 1: 'static'},)",
        "a batch of 9 gives (9, 3)",
        "another width is refused",
    ]
