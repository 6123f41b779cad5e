"""Sparse, quantized, nested and meta tensors."""

from collections import OrderedDict

import torch
import torch._dynamo
from torch import _utils, nn
from torch.nested._internal import nested_tensor as jagged

from .tensors import one
from .tools import Call, derived, ramp, respelled, save, saved, spelled, storage_of, with_options

PATTERN = torch.tensor([[1.0, 0, 0, 2], [0, 0, 0, 0], [0, 3, 0, 0], [4, 0, 5, 6]])


def sparse():
    coo = PATTERN.to_sparse()
    yield one("coo", "Coalesced.", coo)
    repeated = torch.sparse_coo_tensor([[2, 0, 2], [1, 1, 1]], [1.0, 2.0, 4.0], (3, 2))
    yield one("coo_uncoalesced", "Unsorted, with an index given twice.", repeated)
    yield one("coo_hybrid", "One sparse dimension and one dense.", PATTERN.to_sparse(1))
    yield one("coo_rank_3", "Three sparse dimensions.", PATTERN.reshape(2, 2, 4).to_sparse())
    yield one("coo_scalar", "No dimensions.", torch.tensor(3.0).to_sparse())
    yield one("coo_empty", "No stored elements.", torch.zeros(2, 3).to_sparse())
    huge = torch.sparse_coo_tensor([[5, 2**30 - 1], [0, 7]], [1.0, 2.0], (2**30, 2**30))
    yield one("coo_huge", "Far too large to make dense.", huge)
    for name in ("int64", "bool", "bfloat16", "complex64"):
        yield one(f"coo_{name}", f"Values of {name}.", coo.to(getattr(torch, name)))
    pool = torch.tensor([[9, 0, 1], [9, 2, 0]])
    parts = torch.sparse_coo_tensor(pool[:, 1:], ramp(5)[3:], (2, 3))
    yield one("coo_views", "Indices and values are views with offsets.", parts)
    yield one("coo_parameter", "A sparse Parameter.", nn.Parameter(coo))
    old = Call(_utils._rebuild_sparse_tensor, coo.layout, (coo.indices(), coo.values(), coo.shape))
    unflagged = torch.sparse_coo_tensor(coo.indices(), coo.values(), coo.shape)
    yield spelled("coo_three_items", "Before is_coalesced was saved.", old, unflagged)
    wide = torch.cat([PATTERN, PATTERN[:, :2]], 1)
    for name, block in (("csr", None), ("csc", None), ("bsr", (2, 3)), ("bsc", (2, 3))):
        form = {"layout": getattr(torch, f"sparse_{name}"), "blocksize": block}
        yield one(name, "A matrix that is not square.", wide.to_sparse(**form))
        batch = torch.stack([wide, -wide.flip(0)]).to_sparse(**form)
        yield one(f"{name}_batched", "A batch dimension first.", batch)
        hybrid = torch.stack([wide, 2 * wide], -1).to_sparse(**form, dense_dim=1)
        yield one(f"{name}_hybrid", "A dense dimension last.", hybrid)
    csr = PATTERN.to_sparse_csr()
    rows, columns = csr.crow_indices().int(), csr.col_indices().int()
    narrow = torch.sparse_csr_tensor(rows, columns, csr.values().clone(), csr.shape)
    yield one("csr_int32", "32-bit indices.", narrow)
    yield one("csr_empty", "No stored elements.", torch.zeros(2, 3).to_sparse_csr())
    yield one("csr_requires_grad", "The flag is on the values.", csr.clone().requires_grad_())
    data = respelled(save({"x": csr}), b"_rebuild_sparse_tensor", b"_rebuild_sparse_csr_tensor")
    yield derived("csr_old_name", "The function's name in torch 1.13.", data, {"x": csr})


def _sub_byte(shape, dtype, levels):
    values = (ramp(*shape) * 3 % levels - 1) * 0.5
    tensor = torch.quantize_per_tensor(values, 0.5, 1, dtype)
    # torch leaves the bytes after the last value uninitialised.
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    raw[-(-tensor.numel() * (levels.bit_length() - 1) // 8) :] = 0
    return tensor


def quantized():
    x = (ramp(2, 3) - 3) * 1.5
    scales, zero_points = torch.tensor([0.5, 0.25, 0.125]).double(), torch.tensor([1, 20, 3])
    for name in ("qint8", "quint8", "qint32"):
        dtype = getattr(torch, name)
        yield one(name, "Per tensor.", torch.quantize_per_tensor(x, 0.25, 13, dtype))
        per_channel = torch.quantize_per_channel(x, scales, zero_points, 1, dtype)
        yield one(f"{name}_per_channel", "Along axis 1.", per_channel)
    first = torch.quantize_per_channel(
        x, scales[:2].clone(), zero_points[:2].clone(), 0, torch.qint8
    )
    yield one("per_channel_axis_0", "Along axis 0.", first)
    floats = torch.quantize_per_channel(x, scales.float(), zero_points / 2, 1, torch.quint8)
    yield one("per_channel_float", "Float zero points, under the same tag.", floats)
    for name, levels in (("quint4x2", 16), ("quint2x4", 4)):
        dtype = getattr(torch, name)
        yield one(name, "Packed low bits first.", _sub_byte((2, 4), dtype, levels))
        yield one(f"{name}_odd", "Packing runs on across rows.", _sub_byte((3, 3), dtype, levels))
    q = torch.quantize_per_tensor(ramp(3, 4), 0.1, -7, torch.qint8)
    yield one("inexact_scale", "A scale that float32 cannot hold.", q)
    yield one("transposed", "Strides apply.", q.t())
    yield one("sliced", "The offset applies.", q[1:, 1:3])
    yield one("scalar", "No dimensions.", q[1, 1])
    yield one("empty", "No elements.", torch.quantize_per_tensor(ramp(0, 2), 0.5, 0, torch.qint8))
    layer = torch.ao.nn.quantized.Linear(4, 3)
    layer.set_weight_bias(torch.quantize_per_tensor(ramp(3, 4), 0.5, 0, torch.qint8), ramp(3))
    yield saved("state_dict", "A quantized Linear holds a dtype and a tuple.", layer.state_dict())
    parameters = torch.per_channel_affine, [0.5, 0.25], [1, 20], 0
    yield spelled("per_channel_lists", "Lists, as in torch 1.3.", qtensor(first, parameters), first)
    vectors = floats.q_per_channel_scales(), floats.q_per_channel_zero_points()
    tagged = qtensor(floats, (torch.per_channel_affine_float_qparams, *vectors, 1))
    yield spelled("per_channel_float_tag", "Float zero points under their own tag.", tagged, floats)
    listed = torch.per_channel_affine, [0.5, 0.25], [1, 20], [0]
    yield spelled("early_axis_list", "The axis is in a list.", qtensor(first, listed), first)
    geometry = storage_of(q), 0, tuple(q.shape), q.stride()
    eight = Call(_utils._rebuild_qtensor, *geometry, 0.1, -7, False, OrderedDict())
    yield spelled("early_eight_arguments", "Scale and zero point are two arguments.", eight, q)


def qtensor(tensor, parameters, size=None):
    arguments = storage_of(tensor), 0, size or tuple(tensor.shape), tensor.stride(), parameters
    return Call(_utils._rebuild_qtensor, *arguments, False, OrderedDict())


def njt(values, offsets, **more):
    """The shortest form of a jagged tensor."""
    return Call(jagged._rebuild_njt, {"values": values, "offsets": torch.tensor(offsets), **more})


def nested():
    def rows():
        return [ramp(2, 3), ramp(1, 3, start=7), ramp(3, 3, start=10)]

    make = torch.nested.nested_tensor
    yield one("strided", "Items that differ in their first dimension.", make(rows()))
    yield one("strided_ragged_2", "Both dimensions differ.", make([ramp(2, 3), ramp(1, 2)]))
    yield one("strided_int64", "Vectors of integers.", make([ramp(2).long(), ramp(4).long()]))
    yield one("strided_empty_item", "An item with no elements.", make([ramp(0, 2), ramp(2, 2)]))
    yield one("strided_transposed", "Items with strides.", make(rows()).transpose(1, 2))

    def join(values, offsets, *lengths, **options):
        indices = [torch.as_tensor(index) for index in (offsets, *lengths)]
        return torch.nested.nested_tensor_from_jagged(values, *indices, **options)

    yield one("jagged", "Values and offsets; the cache is empty.", join(ramp(6, 2), [0, 2, 3, 6]))
    yield one("jagged_cached", "Both lengths are cached.", make(rows(), layout=torch.jagged))
    yield one("jagged_max_seqlen", "One is cached.", join(ramp(5, 2), [0, 2, 5], max_seqlen=3))
    yield one("jagged_lengths", "Gaps between items.", join(ramp(7, 2), [0, 3, 7], [2, 3]))
    yield one("jagged_vectors", "Items of one dimension.", join(ramp(5).long(), [0, 1, 5]))
    yield one("jagged_empty_item", "Equal offsets.", join(ramp(3, 2), [0, 2, 2, 3]))
    yield one("jagged_bfloat16", "Values of bfloat16.", join(ramp(3, 2).bfloat16(), [0, 1, 3]))
    narrow = torch.tensor([0, 1, 3], dtype=torch.int32)
    yield one("jagged_int32_offsets", "32-bit offsets.", join(ramp(3, 2), narrow))
    yield one("jagged_index_2", "Ragged in dimension 2.", join(ramp(2, 5), [0, 2, 5], jagged_dim=2))
    turned = join(ramp(5, 2, 3), [0, 2, 5]).transpose(1, 2)
    yield one("jagged_transposed", "Values that are not contiguous.", turned)
    leaf = join(ramp(3, 2), [0, 1, 3]).detach().requires_grad_()
    yield one("jagged_requires_grad", "A leaf that wants a gradient.", leaf)
    plain = join(ramp(3, 2), [0, 1, 3])
    yield spelled("jagged_minimal", "The most portable form.", njt(ramp(3, 2), [0, 1, 3]), plain)
    gapped = join(ramp(7, 2), [0, 3, 7], [2, 3])
    spelling = njt(ramp(7, 2), [0, 3, 7], lengths=torch.tensor([2, 3]))
    yield spelled("jagged_minimal_lengths", "The same, with lengths.", spelling, gapped)
    cls, values, offsets = jagged.NestedTensor, ramp(7, 2), torch.tensor([0, 3, 7])
    state = {"_values": values, "_offsets": offsets, "_lengths": torch.tensor([2, 3])}
    state |= {"_ragged_idx": 1, "_metadata_cache": {}}
    old = Call(torch._tensor._rebuild_from_type_v2, cls, cls, (values, offsets), state)
    yield spelled("jagged_constructor", "torch 2.4 has lengths only in the state.", old, gapped)


def meta():
    def blank(*shape, **options):
        return torch.empty(shape, device="meta", **options)

    yield one("matrix", "A shape and no record.", blank(2, 3))
    yield one("scalar", "No dimensions.", blank())
    yield one("empty", "No elements either.", blank(0, 3))
    yield one("huge", "Four terabytes, none of them here.", blank(2**20, 2**20))
    yield one("transposed", "Strides are kept.", blank(2, 3).t())
    yield one("sliced", "The offset is not saved.", blank(4, 5)[1:, 2:])
    yield one("requires_grad", "A leaf that wants a gradient.", blank(2, requires_grad=True))
    yield one("parameter", "A Parameter.", nn.Parameter(blank(2, 2)))
    for name in ("bfloat16", "uint16", "float8_e4m3fn", "int4"):
        yield one(name, f"Of {name}.", blank(3, dtype=getattr(torch, name)))
    yield saved(
        "state_dict", "A module built on meta.", nn.Linear(3, 2, device="meta").state_dict()
    )
    yield saved("beside_data", "Keys skip meta tensors.", {"a": blank(2), "b": ramp(2)})
    noted = blank(2)
    noted.role = "placeholder"
    yield one("attributes", "With an attribute.", noted)
    tree = {"x": torch.UntypedStorage(12, device="meta")}
    with torch.serialization.skip_data():
        data = save(tree)
    yield with_options("storage", "Only skip_data saves one. It reserves a record.", data, tree)
