"""Dense tensors: shapes, views and dtypes."""

from collections import OrderedDict

import torch
from torch import _utils, nn

from .tools import (
    Call,
    derived,
    filled,
    from_bytes,
    on_device,
    ramp,
    respelled,
    save,
    saved,
    spelled,
    storage_of,
    view,
)

CLASSIC = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8"]
CLASSIC += ["bool", "complex128", "complex64"]
FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
PACKED = ["float4_e2m1fn_x2", "bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"]
UNTYPED = ["uint16", "uint32", "uint64", "complex32", *FLOAT8, *PACKED]


def one(name, about, tensor):
    return saved(name, about, {"x": tensor})


def dense():
    yield saved("bare_tensor", "A tensor at the top, in no container.", ramp(3))
    yield one("vector", "One dimension.", ramp(5))
    yield one("matrix", "Two dimensions.", ramp(2, 3))
    yield one("rank_4", "Size and stride need MARK and TUPLE.", ramp(2, 3, 2, 2))
    yield one("rank_12", "Many dimensions.", ramp(2, *[1] * 10, 3))
    yield one("scalar", "No dimensions, one element.", torch.tensor(2.5))
    yield one("one_element", "Shape [1], which is not a scalar.", ramp(1))
    yield one("empty", "No elements, and an empty record.", torch.empty(0))
    yield one("empty_rank_3", "No elements, but a shape.", torch.empty(2, 0, 3))
    yield one("empty_wide", "A dimension that needs LONG1.", torch.empty(0, 2**33))
    yield one("size_300", "A size that needs BININT2.", ramp(300, dtype=torch.int16))
    yield one("zeros", "True zeros, with a true CRC.", torch.zeros(2, 3))
    yield one("requires_grad", "A leaf that wants a gradient.", ramp(3).requires_grad_())
    yield one("parameter", "An nn.Parameter.", nn.Parameter(ramp(2, 2)))
    yield one("parameter_frozen", "A Parameter with no gradient.", nn.Parameter(ramp(2), False))
    yield one("parameter_integer", "An integer Parameter.", nn.Parameter(ramp(2).long(), False))
    yield saved("two_tensors", "Two storages.", {"a": ramp(2), "b": ramp(3, start=7)})
    many = {f"t{index}": ramp(2, start=index) for index in range(12)}
    yield saved("twelve_tensors", "Key 10 sorts before key 2 as text.", many)
    many = {f"t{index}": ramp(1, start=index) for index in range(40)}
    yield saved("forty_tensors", "The memo passes 256 entries: LONG_BINPUT.", many)
    mixed = {"a": torch.empty(0), "b": ramp(2), "c": torch.empty(0, dtype=torch.int64)}
    yield saved("empty_between", "Empty records have no descriptor.", mixed)
    yield saved("list_of_tensors", "Tensors in a list.", [ramp(2), ramp(1, 2, start=5)])
    tree = {"model": {"layers": [{"w": ramp(2)}, {"w": ramp(2, start=3)}]}, "pair": (ramp(1), 3)}
    yield saved("tree", "Tensors at several depths.", tree)
    yield saved("dotted_keys", "Two paths, one dotted name.", {"a.b": ramp(1), "a": {"b": ramp(2)}})
    yield saved("unicode_key", "A name beyond ASCII.", {"вес/重み 🙂": ramp(2)})
    yield from _models()
    for device in ("cuda:0", "mps"):
        pair = {"a": on_device(ramp(2), device), "b": on_device(ramp(3), device)}
        yield saved(f"device_{device.split(':')[0]}", f"Storages tagged {device}.", pair)
    mixed = {"a": on_device(ramp(2), "cuda:1"), "b": ramp(3), "c": on_device(ramp(1), "xpu:0")}
    yield one("device_unknown", "Any location is taken.", on_device(ramp(2), "quantum:7"))
    yield saved("device_mixed", "Three device tags in one file.", mixed)
    yield from _spellings()


def _models():
    yield saved("state_dict_linear", "It has _metadata.", filled(nn.Linear(3, 2)).state_dict())
    model = filled(nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU()))
    yield saved("state_dict_sequential", "Module names equal storage keys.", model.state_dict())
    model = filled(nn.Linear(2, 2))
    yield saved("state_dict_parameters", "Saved with keep_vars.", model.state_dict(keep_vars=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.125, betas=(0.5, 0.75))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    yield saved("optimizer_adam", "Integer keys and scalar steps.", optimizer.state_dict())
    training = {"epoch": 3, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    yield saved("training_state", "Weights, optimizer and a counter.", training | {"loss": 0.25})


def _spellings():
    x = ramp(2, 3)
    storage = storage_of(x)
    first = Call(_utils._rebuild_tensor, storage, 0, (2, 3), (3, 1))
    yield spelled("form_v1", "_rebuild_tensor, the oldest call.", first, x)
    yield spelled("form_list_sizes", "Size and stride as lists.", view(x, 0, [2, 3], [3, 1]), x)
    no_hooks = Call(_utils._rebuild_tensor_v2, storage, 0, (2, 3), (3, 1), False, None)
    yield spelled("form_hooks_none", "None for the hooks, as in torch 0.4.", no_hooks, x)
    arguments = x.untyped_storage(), 0, (2, 3), (3, 1), False, OrderedDict(), x.dtype
    third = Call(_utils._rebuild_tensor_v3, *arguments)
    yield spelled("form_v3_float32", "_rebuild_tensor_v3 with a classic dtype.", third, x)
    raw = ramp(2, 3, dtype=torch.uint8)
    untyped = view(raw.untyped_storage(), 0, (2, 3), (3, 1))
    yield spelled("form_v2_untyped", "An untyped storage gives uint8.", untyped, raw)
    moved = Call(_utils._rebuild_device_tensor_from_cpu_tensor, x, x.dtype, "xla:0", False)
    meaning = on_device(x.clone(), "xla:0")
    yield spelled("form_xla", "The form for devices that have no storage.", moved, meaning)


def views():
    grid, line = ramp(4, 5), ramp(10)
    yield one("transposed", "Column-major strides.", ramp(2, 3).t())
    yield one("transposed_square", "Only the strides show it.", ramp(3, 3).t())
    yield one("permuted", "Three axes reordered.", ramp(2, 3, 4).permute(2, 0, 1))
    last = ramp(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    yield one("channels_last", "The memory format of convolutions.", last)
    yield one("offset", "A contiguous run that starts inside its storage.", line[3:7])
    yield one("prefix", "A storage longer than its tensor.", line[:4])
    yield one("last_element", "A scalar at the very end of its storage.", line[9])
    yield one("row", "One row of a matrix.", grid[2])
    yield one("column", "One column of a matrix.", grid[:, 3])
    yield one("column_slice", "Gaps between rows.", grid[:, 1:3])
    yield one("step", "Every third element.", line[1::3])
    yield one("block_transposed", "Offset, gaps and order at once.", grid[1:3, 1::2].t())
    yield one("diagonal", "A stride that is no row's length.", grid.diagonal())
    yield one("expanded", "Stride 0.", ramp(3).expand(2, 3))
    yield one("expanded_scalar", "Six elements on four bytes.", torch.tensor(7.0).expand(2, 3))
    yield one("overlapping", "Windows that share elements.", line.unfold(0, 4, 2))
    yield one("unit_stride_free", "A size-1 axis has any stride.", line.as_strided((1, 3), (99, 1)))
    yield one("empty_slice", "No elements, on a full storage.", line[4:4])
    yield one("empty_past_end", "No elements, at the storage's end.", line[10:])
    yield one("parameter_transposed", "A Parameter that is a view.", nn.Parameter(ramp(2, 3).t()))
    yield one(
        "uint16_offset", "v3 offsets count elements too.", ramp(3, 3).to(torch.uint16)[1:].t()
    )
    yield one("bfloat16_column", "A view of 2-byte items.", ramp(3, 3).bfloat16()[:, 1])
    yield saved("same_tensor_twice", "One object under two names.", {"a": line, "b": line})
    yield saved("tied", "Two equal views of one storage.", {"a": grid, "b": grid.detach()})
    yield saved("halves", "Two disjoint views of one storage.", {"a": line[5:], "b": line[:5]})
    yield saved("base_and_transpose", "One storage read two ways.", {"a": grid, "b": grid.t()})
    raw = ramp(8, dtype=torch.uint8)
    recast = {"a": raw, "b": raw.view(torch.uint16), "c": raw.view(torch.float8_e5m2)}
    yield saved("shared_across_dtypes", "Untyped views may share a key with bytes.", recast)
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    yield saved("tied_state_dict", "Tied embeddings.", filled(model).state_dict())
    z = torch.complex(ramp(2, 3), -ramp(2, 3, start=11))
    yield one("conj", "The stored bytes are not conjugated.", z.conj())
    yield one("conj_transposed", "The conj bit with strides.", z.to(torch.complex128).mH)
    yield one("conj_complex32", "The conj bit in the v3 form.", z.to(torch.complex32).conj())
    yield one("neg", "The stored bytes are not negated.", ramp(4)._neg_view())
    yield one("neg_imag", "How the neg bit arises in practice.", z.conj().imag)
    yield one("neg_integer", "The neg bit on integers.", ramp(3, dtype=torch.int32)._neg_view())
    yield one("neg_conj", "Both bits.", z.conj()._neg_view())
    yield saved("conj_and_base", "One storage, two sets of values.", {"a": z, "b": z.conj()})
    yield saved("storage_typed", "A storage with no tensor.", {"x": storage_of(ramp(3))})
    yield saved("storage_untyped", "An untyped storage.", {"x": ramp(3).untyped_storage()})
    yield saved("storage_and_view", "They share.", {"s": storage_of(line), "x": line[2:4]})


def sample(name):
    """A 2x3 tensor whose bytes all differ, so that any wrong width or order shows."""
    dtype = getattr(torch, name)
    if dtype == torch.bool:
        return torch.tensor([[True, False, True], [False, False, True]])
    return from_bytes(range(1, 1 + 6 * dtype.itemsize), dtype).reshape(2, 3)


def dtypes():
    for name in CLASSIC + UNTYPED:
        yield one(name, f"A {name} matrix.", sample(name))
    for name in FLOAT8:
        every = from_bytes(range(256), getattr(torch, name))
        yield one(f"{name}_all", "All 256 bit patterns.", every)
    for name in ("float64", "float32", "float16", "bfloat16"):
        dtype = getattr(torch, name)
        info = torch.finfo(dtype)
        edges = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, info.max, info.tiny, info.tiny / 4]
        edges = torch.tensor(edges, dtype=dtype)
        yield one(f"{name}_edges", "Zeros, infinities, NaN and a subnormal.", edges)
    nans = from_bytes(bytes.fromhex("0100807f 3412c0ff"), torch.float32)
    yield one("float32_nan_payloads", "A signalling NaN and a negative one keep their bits.", nans)
    for name in ("int64", "int8", "uint32", "uint64"):
        info = torch.iinfo(dtype := getattr(torch, name))
        edges = torch.tensor([info.min, info.max, info.max - 1], dtype=dtype)
        yield one(f"{name}_edges", "The ends of the range.", edges)
    yield one("uint16_empty", "An empty untyped storage.", torch.empty(0, 2, dtype=torch.uint16))
    yield saved("all_classic", "Every typed storage class.", {n: sample(n) for n in CLASSIC})
    later = [("bcomplex32", "complex32", "2.14"), ("float8_e5m3fnu", "float8_e5m2", "2.16")]
    for name, twin, release in later:
        tree = {"x": sample(twin)}
        data = respelled(save(tree), f"\n{twin}\n".encode(), f"\n{name}\n".encode())
        case = derived(name, f"Added in torch {release}; made from a {twin} file.", data, tree)
        case.value["items"][0][1]["dtype"] = name
        yield case
