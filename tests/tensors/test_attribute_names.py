"""torch restores attributes with `setattr`, so some names fail to load and some change values."""

import inspect
import io

import pytest

import ptfmt
from ptfmt._pickling.globals import known
from tests.support.archives import edit_pickle
from tests.support.arrays import ramp
from tests.support.saving import saved


def renamed(name, **options):
    """The file of a tensor whose one attribute, another tensor, has that name of four letters."""
    data = saved(ptfmt.tensor(ramp(2), attrs={"abcd": -ramp(2)}, **options))
    return edit_pickle(data, lambda pickled: pickled.replace(b"abcd", name.encode()))


@pytest.mark.parametrize("name", ["name", "shape", "data", "requires_grad"])
@pytest.mark.parametrize("parameter", [False, True])
def test_the_name_of_a_property_is_not_saved(name, parameter):
    dense = ptfmt.tensor(ramp(2), parameter=parameter)
    for made in (dense, ptfmt.JaggedTensor(ramp(2), [0, 2], parameter=parameter)):
        made.attrs[name] = 1
        with pytest.raises(ptfmt.UnsupportedError, match=rf"obj\['w'\]: the attribute '{name}'"):
            saved({"w": made})


def test_a_subclass_may_have_redefined_the_name():
    made = ptfmt.tensor(ramp(2), attrs={"data": 1, "name": "w"})
    made.subclass = "example.Tagged"
    with ptfmt.open(saved(made, allow_globals=["example.Tagged"])) as ck:
        assert ck.tree.attrs == made.attrs


@pytest.mark.parametrize("parameter", [False, True])
def test_a_file_in_which_an_attribute_replaces_the_values_is_refused(parameter):
    with pytest.raises(ptfmt.CorruptError, match="'data' for its values"):
        ptfmt.load(renamed("data", parameter=parameter))


def test_check_knows_that_torch_cannot_set_a_read_only_property():
    assert ptfmt.check(renamed("note")).ok
    assert "'name'" in str(ptfmt.check(renamed("name")).problems[0])


@pytest.mark.torch
def test_the_names_are_torchs(torch):
    kind = torch.nn.Parameter
    names = {
        name for name in dir(kind) if inspect.isdatadescriptor(inspect.getattr_static(kind, name))
    }
    assert names == known.TENSOR_PROPERTIES
    assert torch.load(io.BytesIO(renamed("data"))).tolist() == [-1, -2]
    with pytest.raises(AttributeError, match="not writable"):
        torch.load(io.BytesIO(renamed("name")))
