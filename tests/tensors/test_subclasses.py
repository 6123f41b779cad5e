"""Parameters, Buffers, subclasses, devices without storage, and DTensor."""

import io
from collections import OrderedDict

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import ramp, same_bits
from tests.support.cases import case
from tests.support.saving import saved, saved_again, torch_loaded, torch_saved
from tests.support.tensors import array_of, both_ways, described_x, opaque_call, reference


def opened(name):
    return ptfmt.open(case(name).read_bytes())


def test_parameters_and_buffers():
    parameter, buffer = opened("marks/parameter_state")["x"], opened("marks/buffer")["x"]
    assert (parameter.is_parameter, parameter.attrs) == (True, {"lr": 0.5})
    assert (buffer.is_parameter, buffer.attrs) == (False, {"persistent": True, "_is_buffer": True})


def test_a_subclass_keeps_its_name_and_can_lose_it():
    with opened("objects/subclass_state") as ck:
        x = ck["x"]
        assert (x.subclass, x.attrs) == ("example.Tagged", {"tag": "left"})
        assert ck.foreign_globals == ["example.Tagged"]
        with pytest.raises(ptfmt.UnsupportedError, match="allow_globals"):
            saved(x)
        x.subclass = None
        assert same_bits(ptfmt.load(saved(x), weights_only=True), x.numpy())
        with pytest.raises(ptfmt.UnsupportedError, match="not a name"):
            x.subclass = "Tagged"


def test_an_empty_state_stays_empty():
    """Python 3.10 saves {} for a subclass with no attributes, and later ones save None."""
    dense = ptfmt.Storage.from_array(ramp(2)), 0, (2,), (*[1],), False, OrderedDict()
    names = reference("torch._utils._rebuild_tensor_v2"), reference("example.Tagged")
    for state in ({}, None):
        spelled = opaque_call("torch._tensor._rebuild_from_type_v2", *names, dense, state)
        data = saved(spelled, allow_globals=["example.Tagged"])
        assert saved_again(data) == data


def test_a_wrapper_is_never_taken_for_its_inner_tensor():
    for x in both_ways(case("objects/wrapper_subclass")):
        assert repr(x) == "<WrapperTensor float32 (2, 2), example.Scaled>"
        assert (x.attrs["scale"], x.attrs["inner"].dtype) == (0.5, np.int8)
        with pytest.raises(ptfmt.UnsupportedError, match="attrs"):
            np.asarray(x)
    assert list(opened("objects/wrapper_subclass")) == ["x", "x.inner"]
    with pytest.raises(ptfmt.UnsupportedError, match=r"example\.Scaled"):
        ptfmt.load(case("objects/wrapper_subclass"), weights_only=True)


def test_a_wrappers_own_state_is_reachable():
    placing = ptfmt.TensorLayout("strided"), ptfmt.Device("cpu")
    subclass, function = (
        reference("example.Scaled"),
        reference("torch._utils._rebuild_wrapper_subclass"),
    )
    args = subclass, ptfmt.DType("float32"), (2,), (1,), 0, *placing, False
    spelled = opaque_call(
        "torch._tensor._rebuild_from_type_v2", function, subclass, args, [ramp(2), 0.5]
    )
    data = saved({"x": spelled}, allow_globals=["example.Scaled"])
    assert list(ptfmt.open(data)) == ["x", "x.state.0"]
    assert same_bits(ptfmt.load(data)["x"].state[0], ramp(2))
    assert saved_again(data) == data


def test_a_new_wrapper_has_torchs_bytes():
    path = case("objects/wrapper_subclass")
    attrs = ptfmt.load(path)["x"].attrs
    wrapper = ptfmt.WrapperTensor("example.Scaled", (2, 2), "float32", attrs=attrs)
    assert saved({"x": wrapper}, allow_globals=["example.Scaled"]) == path.read_bytes()


def test_a_device_without_storage():
    path = case("dense/form_xla")
    x = ptfmt.open(path.read_bytes())["x"]
    assert x.device.startswith("xla")
    assert same_bits(x.numpy(), array_of(described_x(path)))
    assert saved_again(path) == path.read_bytes()
    assert saved({"x": ptfmt.tensor(x.numpy(), device=x.device)}) == path.read_bytes()


@pytest.mark.parametrize("name", ["shard", "replicate", "partial"])
def test_a_dtensor_is_never_taken_for_its_shard(name):
    path = case(f"objects/dtensor_{name}")
    node = described_x(path)
    for x in both_ways(path):
        assert (list(x.shape), x.coordinate) == (node["shape"], (1,))
        assert list(map(str, x.placements)) == node["placements"]
        assert same_bits(np.asarray(x.local), array_of(node["local"]))
        assert node["placements"][0] in repr(x)
        with pytest.raises(ptfmt.UnsupportedError, match=r"\.local"):
            np.asarray(x)
    assert opened(f"objects/dtensor_{name}").foreign_globals == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (((5, 3), ["shard:0"], [2], 0), r"needs \(3, 3\) for rank 0"),
        (((4, 3), ["replicate"], [2], 0), r"needs \(4, 3\)"),
        (((4, 3), ["shard:2"], [2], 0), "lacks"),
        (((4, 3), ["Shard(0)"], [2], 0), "not a placement"),
        (((4, 3), ["shard:0"], [2, 1], 0), "needs 2 placements"),
        (((4, 3), ["shard:0"], [2], 2), "no rank 2"),
    ],
)
def test_the_dtensor_constructor_refuses(arguments, cause):
    with pytest.raises(ptfmt.Error, match=cause):
        ptfmt.DTensor(ramp(2, 3), *arguments)


def test_a_dtensor_that_lacks_its_state():
    x = ptfmt.load(case("objects/dtensor_shard"))["x"]
    x.attrs.clear()
    assert "incomplete" in repr(x)
    for name in ("local", "placements"):
        with pytest.raises(ptfmt.CorruptError, match=name):
            getattr(x, name)


@pytest.fixture
def last_of_four(torch):
    """Rank 3 of 4, in a process group that needs no other process."""
    from torch.distributed import tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    yield tensor
    torch.distributed.destroy_process_group()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("mesh_shape", "dims", "names"),
    [
        ((4,), [0], None),
        ((4,), [1], ("fsdp",)),
        ((2, 2), [None, 0], ("dp", "tp")),
        ((2, 2), [0, 0], None),
        ((1, 4), [1, 0], None),
    ],
)
def test_dtensor_against_torch(torch, last_of_four, mesh_shape, dims, names):
    mesh = last_of_four.init_device_mesh("cpu", mesh_shape, mesh_dim_names=names)
    spread = [last_of_four.Replicate() if dim is None else last_of_four.Shard(dim) for dim in dims]
    whole = torch.from_numpy(ramp(7, 5))
    theirs = last_of_four.distribute_tensor(whole, mesh, spread, src_data_rank=None)
    data = torch_saved(torch, torch.nn.Parameter(theirs))
    assert saved_again(data) == data
    read = ptfmt.load(data)
    assert (read.shape, read.is_parameter) == ((7, 5), True)
    assert read.coordinate == tuple(mesh.get_coordinate())
    assert [placement.dim for placement in read.placements] == dims
    assert same_bits(read.local, theirs.to_local().numpy())
    built = ptfmt.DTensor(read.local, (7, 5), read.placements, mesh_shape, 3, mesh_dim_names=names)
    returned = torch_loaded(torch, built)
    assert returned._spec == theirs._spec
    assert torch.equal((returned + theirs).to_local(), 2 * theirs.to_local())


@pytest.mark.torch
def test_new_attributes_and_subclasses_have_torchs_bytes(torch):
    from ptfmt._conformance.example_classes import Tagged

    array = ramp(2)
    parameter = torch.nn.Parameter(torch.from_numpy(array))
    parameter.group = "decay"
    ours = ptfmt.tensor(array, parameter=True, requires_grad=True, attrs={"group": "decay"})
    assert saved(ours) == torch_saved(torch, parameter)
    ours = ptfmt.tensor(array, attrs={"persistent": True, "_is_buffer": True})
    assert saved(ours) == torch_saved(torch, torch.nn.Buffer(torch.from_numpy(array)))

    ours = ptfmt.tensor(array, parameter=True, requires_grad=True)
    ours.subclass = "example.Tagged"
    data = saved(ours, allow_globals=[ours.subclass])
    assert data == torch_saved(
        torch, torch.nn.Parameter(torch.from_numpy(array).as_subclass(Tagged))
    )
    assert ptfmt.open(data).tree.is_parameter
    with torch.serialization.safe_globals([Tagged]):
        assert isinstance(torch.load(io.BytesIO(data)), torch.nn.Parameter)
