"""Attributes on tensors, and objects of classes that a reader does not know."""

import argparse
import copy
import types

import numpy as np
import torch
import torch._dynamo
import torch.distributed.tensor as distributed
from torch import nn
from torch._dynamo import decorators
from torch.testing._internal.distributed.fake_pg import FakeStore

from ptfmt._conformance import example_classes as example

from .tensors import one
from .tools import New, built_twice, derived, filled, ramp, respelled, save, saved


def having(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def marked(*marks, tensor=None):
    tensor = ramp(4, 3) if tensor is None else tensor
    for mark, dimension, *options in marks:
        getattr(decorators, f"mark_{mark}" if mark != "maybe" else "maybe_mark_dynamic")(
            tensor, dimension, **dict(*options)
        )
    return tensor


def marks():
    yield one("attribute", "A tensor with one attribute.", having(ramp(2), note="kept"))
    yield one("attribute_tensor", "An attribute that is a tensor.", having(ramp(2), scale=ramp(1)))
    yield one("attribute_view", "Attributes on a view.", having(ramp(3, 2).t()[1:], a=1, b=[2.0]))
    yield one("attribute_uint16", "Around the v3 form.", having(ramp(2).to(torch.uint16), a=None))
    yield one("attribute_named_size", "Attributes change no value.", having(ramp(2), size_=[9]))
    yield one("parameter_state", "A Parameter's attributes.", having(nn.Parameter(ramp(2)), lr=0.5))
    yield one("buffer", "nn.Buffer is a tensor with two attributes.", nn.Buffer(ramp(2)))
    yield one("dynamic", "mark_dynamic.", marked(("dynamic", 0)))
    yield one("dynamic_bounds", "With bounds.", marked(("dynamic", 0, {"min": 2, "max": 64})))
    yield one("maybe_dynamic", "maybe_mark_dynamic.", marked(("maybe", 1)))
    yield one("maybe_dynamic_both", "On two dimensions.", marked(("maybe", [0, 1])))
    yield one("static", "mark_static.", marked(("static", 0)))
    yield one("unbacked", "mark_unbacked.", marked(("unbacked", 0)))
    yield one("unbacked_strict", "The strict kind.", marked(("unbacked", 0, {"strict": True})))
    yield one("unbacked_bounds", "With bounds.", marked(("unbacked", 1, {"min": 1, "max": 9})))
    yield one("mixed", "A different mark on each dimension.", marked(("dynamic", 0), ("static", 1)))
    parameter = marked(("maybe", 0), tensor=nn.Parameter(ramp(4, 3)))
    yield one("marked_parameter", "A mark on a Parameter.", parameter)
    pinned = ramp(2)
    decorators.mark_static_address(pinned)
    yield one("static_address", "mark_static_address.", pinned)
    bounds = New(decorators._DimRange, {"dim": 0, "min": 2, "max": 64})
    older = {
        "dynamic_2_1": ("torch 2.1 writes only the set.", {}),
        "dynamic_2_9": (
            "Bounds as torch 2.4 to 2.9 write them.",
            {"_dynamo_dynamic_range": {bounds}},
        ),
    }
    for name, (about, attributes) in older.items():
        tree = {"x": having(ramp(4, 3), _dynamo_dynamic_indices={0}, **attributes)}
        yield derived(name, about, save(tree), tree)
    weak = having(ramp(4, 3), _dynamo_weak_dynamic_indices={1})
    having(weak, _dynamo_dynamic_range={decorators._DimRange(1, 2, 9)})
    tree = {"x": having(weak, _has_dynamo_dim_marking=True)}
    yield derived("maybe_dynamic_bounds", "Bounds as torch 2.16 writes them.", save(tree), tree)


def objects():
    options = argparse.Namespace(lr=0.5, layers=[2, 3])
    yield saved("namespace", "Training arguments beside weights.", {"args": options, "w": ramp(2)})
    yield saved("simple_namespace", "A tensor inside an object.", types.SimpleNamespace(w=ramp(2)))
    yield saved("named_tuple", "NEWOBJ with arguments.", example.Point(1, ramp(2)))
    yield saved("enum", "REDUCE of a foreign class.", [example.Mode.TRAIN])
    yield saved("dict_subclass", "SETITEMS on an object.", example.Table(aa=1, bb=ramp(2)))
    yield saved("list_subclass", "APPENDS on an object.", example.Row([1, ramp(2)]))
    yield saved("class", "A class that is named and not called.", {"kind": example.Config})
    parent, child = example.Config(), example.Config()
    parent.child, child.parent = child, parent
    yield saved("cycle", "Two objects that hold each other.", parent)
    data = built_twice(b"cargparse\nNamespace\n)\x81", {"lr": 1.0}, vars(options))
    yield derived("build_twice", "The later state stands.", data, options)
    yield saved("module", "A whole pickled module.", filled(nn.Linear(2, 1)))
    yield one("subclass", "A tensor subclass.", ramp(2, 2).as_subclass(example.Tagged))
    tagged = having(ramp(2, 2).t().as_subclass(example.Tagged), tag="left")
    yield one("subclass_state", "With strides and an attribute.", tagged)
    wrapper = example.Scaled(ramp(2, 2, dtype=torch.int8), 0.5)
    yield one("wrapper_subclass", "Its data is in its attributes.", wrapper)
    arrays = {"c": np.arange(6.0).reshape(2, 3), "f": np.arange(6, dtype="i2").reshape(2, 3).T}
    yield saved("numpy_arrays", "In C order and in Fortran order.", arrays)
    data = respelled(save(arrays), b"numpy._core.", b"numpy.core.")
    yield derived("numpy_1_arrays", "Under numpy 1's module names.", data, arrays)
    yield saved("numpy_big_endian", "The order is in the dtype's state.", np.arange(3, dtype=">i4"))
    yield saved("numpy_scalars", "Typical of metrics.", [np.float64(0.5), np.int32(7), np.True_])
    yield from _distributed()


def _distributed():
    """Rank 1 of 2, in a process group that needs no second process."""
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    mesh = distributed.init_device_mesh("cpu", (2,))
    placements = {
        "shard": distributed.Shard(0),
        "replicate": distributed.Replicate(),
        "partial": distributed.Partial(),
    }
    for name, placement in placements.items():
        tensor = distributed.DTensor.from_local(ramp(2, 3), copy.copy(mesh), [placement])
        yield one(f"dtensor_{name}", "One rank's part of a DTensor, not the whole.", tensor)
    torch.distributed.destroy_process_group()
