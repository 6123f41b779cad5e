"""Files with one fault each, which a reader must refuse."""

import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict

import numpy as np
import torch
from torch import _utils

from .containers import legacy_pickles, loose_records, model, save_legacy, save_skeleton
from .kinds import njt, qtensor
from .tools import (
    Call,
    broken,
    built_twice,
    central_entry,
    local_header,
    patched,
    payload_offset,
    ramp,
    records_of,
    replaced,
    respelled,
    rewritten,
    save,
    storage_of,
    text,
    view,
    with_pickle,
    without,
    zipped,
)


def cases(faults):
    return [broken(name, about, content) for name, (about, content) in faults.items()]


def dense():
    x = ramp(6)
    data, raw = save({"x": x}), x.numpy().tobytes()
    count = text("cpu") + b"q\x06K\x06"
    rebuild = _utils._rebuild_tensor_v2
    no_parameter = Call(_utils._rebuild_parameter, 7, False, OrderedDict())
    integer_gradient = view(x.long(), 0, (6,), (1,), requires_grad=True)
    twice = save({"a": x, "b": ramp(4)})
    return cases(
        {
            "storage_missing": ("No record for key 0.", rewritten(data, {"data/0": None})),
            "storage_short": ("One byte too few.", rewritten(data, {"data/0": raw[:-1]})),
            "storage_long": ("One byte too many.", rewritten(data, {"data/0": raw + b"\0"})),
            "empty_storage_missing": (
                "Even an empty storage needs its record.",
                rewritten(save({"x": torch.empty(0)}), {"data/0": None}),
            ),
            "count_negative": (
                "A storage of -1 elements.",
                respelled(data, count, count[:-2] + b"J\xff\xff\xff\xff"),
            ),
            "count_huge": (
                "A storage of 2**60 elements.",
                respelled(data, count, count[:-2] + b"\x8a\x08" + struct.pack("<q", 2**60)),
            ),
            "count_conflict": ("One key with two counts.", respelled(twice, text("1"), text("0"))),
            "id_tag": (
                "An id that is no storage.",
                respelled(data, text("storage"), text("other")),
            ),
            "id_short": ("An id with no count.", respelled(data, count, count[:-2])),
            "id_long": ("Only TorchScript has a sixth item.", respelled(data, count, count + b"N")),
            "id_not_tuple": ("An id that is None.", with_pickle(b"\x80\x02NQ.")),
            "too_few_arguments": ("No stride.", Call(rebuild, storage_of(x), 0, (6,))),
            "storage_is_text": ("A string for the storage.", view("0", 0, (6,), (1,))),
            "size_is_float": ("A size of 6.0.", view(x, 0, (6.0,), (1,))),
            "parameter_of_int": ("A Parameter with no tensor.", no_parameter),
            "integer_requires_grad": ("Integers have no gradient.", integer_gradient),
        }
    )


def views():
    x = ramp(6)
    return cases(
        {
            "size_overrun": ("One element too many.", view(x, 0, (7,), (1,))),
            "offset_overrun": ("The offset pushes it past the end.", view(x, 1, (6,), (1,))),
            "stride_overrun": ("The stride takes it past the end.", view(x, 0, (2, 3), (4, 1))),
            "scalar_overrun": ("A scalar just past the end.", view(x, 6, (), ())),
            "empty_storage": ("An element on no bytes.", view(torch.empty(0), 0, (1,), (1,))),
            "offset_negative": ("An offset of -1.", view(x, -1, (2,), (1,))),
            "size_negative": ("A size of -2.", view(x, 0, (-2, 3), (3, 1))),
            "stride_negative": (
                "In bounds, but strides are never negative.",
                view(x, 5, (6,), (-1,)),
            ),
            "stride_wraps": ("Its extent is 0 modulo 2**64.", view(x, 0, (5,), (2**62,))),
            "size_wraps": ("2**64 elements.", view(x, 0, (2**32, 2**32), (0, 0))),
            "rank_mismatch": ("Two sizes and one stride.", view(x, 0, (2, 3), (1,))),
            "flag_unknown": (
                "A flag that may alter values.",
                view(x, 0, (6,), (1,), {"flip": True}),
            ),
            "conj_on_real": (
                "Only complex tensors have it.",
                view(x, 0, (6,), (1,), {"conj": True}),
            ),
        }
    )


def dtypes():
    def third(size, dtype):
        storage = ramp(6, dtype=torch.uint8).untyped_storage()
        return Call(_utils._rebuild_tensor_v3, storage, 0, size, (1,), False, OrderedDict(), dtype)

    two = save({"a": ramp(2), "b": ramp(2, dtype=torch.int32)})
    return cases(
        {
            "storage_class_unknown": (
                "No such storage class.",
                respelled(save({"x": ramp(2)}), b"FloatStorage", b"QuadStorage"),
            ),
            "dtype_unknown": (
                "No such dtype.",
                respelled(save({"x": third((3,), torch.uint16)}), b"uint16", b"uint24"),
            ),
            "dtype_is_number": ("A number for the dtype.", third((3,), 5)),
            "untyped_overrun": (
                "The count is bytes: 6 hold 3 elements.",
                third((6,), torch.uint16),
            ),
            "key_with_two_dtypes": (
                "One storage named as float32 and as int32.",
                rewritten(respelled(two, text("1"), text("0")), {"data/1": None}),
            ),
        }
    )


def values():
    encode = b"c_codecs\nencode\n"
    pickles = {
        "pickle_empty": ("No opcodes.", b""),
        "no_stop": ("The pickle just ends.", b"\x80\x02K\x01"),
        "stop_on_empty_stack": ("Nothing to return.", b"\x80\x02."),
        "opcode_unknown": ("Byte 0xFF is no opcode.", b"\x80\x02N\xff."),
        "stack_underflow": ("TUPLE2 with one item.", b"\x80\x02N\x86."),
        "no_mark": ("TUPLE with no MARK.", b"\x80\x02Nt."),
        "memo_unset": ("BINGET of an unset index.", b"\x80\x02h\x05."),
        "string_overrun": ("A string of 4 GiB in 9 bytes.", b"\x80\x02X\xff\xff\xff\xffa."),
        "string_not_utf8": ("BINUNICODE of byte 0xFF.", b"\x80\x02X\x01\0\0\0\xff."),
        "setitems_odd": ("A key with no value.", b"\x80\x02}(K\x01u."),
        "append_to_dict": ("APPEND on a dict.", b"\x80\x02}K\x01a."),
        "setitem_on_tuple": ("SETITEM on a tuple.", b"\x80\x02K\x01\x85K\x00K\x02s."),
        "key_unhashable": ("A list as a key.", b"\x80\x02}]K\x01s."),
        "member_unhashable": ("A list in a set.", b"\x80\x02c__builtin__\nset\n]]a\x85R."),
        "newobj_on_int": ("NEWOBJ of a number.", b"\x80\x02K\x01)\x81."),
        "reduce_on_int": ("REDUCE of a number.", b"\x80\x02K\x01)R."),
        "build_on_list": ("BUILD on a list.", b"\x80\x02]}" + text("a") + b"K\x01sb."),
        "build_on_function": ("BUILD on a global.", b"\x80\x02" + encode + b"}b."),
        "extension_code": ("EXT1 depends on the process.", b"\x80\x02\x82\x01."),
        "bytes_codec": (
            "A codec but latin1.",
            b"\x80\x02" + encode + text("a") + text("rot13") + b"\x86R.",
        ),
    }
    faults = {name: (about, with_pickle(data)) for name, (about, data) in pickles.items()}
    twice = built_twice(b"ccollections\nOrderedDict\n)R", {"a": 1}, {"b": 2})
    faults["build_twice_apart"] = "The second state lacks a key of the first.", twice
    layout = Call(torch.serialization._get_layout, "torch.diagonal")
    size = Call(torch.Size, ("two",))
    return cases(
        faults
        | {"layout_unknown": ("No such layout.", layout), "size_of_text": ("Not integers.", size)}
    )


def sparse():
    def build(layout, indices, count, size):
        parts = *map(torch.tensor, indices), ramp(count), torch.Size(size)
        return Call(_utils._rebuild_sparse_tensor, layout, parts)

    def coo(indices, count=2):
        return build(torch.sparse_coo, [indices], count, (2, 3))

    def csr(rows, columns):
        return build(torch.sparse_csr, [rows, columns], 2, (3, 3))

    return cases(
        {
            "coo_index_at_size": ("Column 3 of 3.", coo([[0, 1], [0, 3]])),
            "coo_index_negative": ("Row -1.", coo([[-1, 1], [0, 2]])),
            "coo_count_mismatch": ("Two indices and three values.", coo([[0, 1], [0, 2]], 3)),
            "coo_rank_mismatch": ("Three index rows for a matrix.", coo([[0, 1], [0, 2], [0, 0]])),
            "csr_column_at_size": ("Column 3 of 3.", csr([0, 1, 1, 2], [0, 3])),
            "csr_rows_decrease": ("Row offsets go back.", csr([0, 2, 1, 2], [0, 1])),
            "csr_rows_start": ("Row offsets start at 1.", csr([1, 1, 1, 2], [0, 1])),
            "csr_rows_overrun": ("Row offsets end past the values.", csr([0, 1, 1, 3], [0, 1])),
            "csr_rows_too_few": ("Offsets for two rows of three.", csr([0, 1, 2], [0, 1])),
            "layout_strided": ("Not a sparse layout.", build(torch.strided, [[[0]]], 1, (2,))),
        }
    )


def quantized():
    q = torch.quantize_per_tensor(ramp(2, 3), 0.5, 0, torch.qint8)
    packed = torch.quantize_per_tensor(ramp(4), 1.0, 0, torch.quint4x2)
    whole = torch.per_tensor_affine, 0.5, 0

    def channels(count, axis):
        scales, zero_points = ramp(count).double(), ramp(count).long()
        return qtensor(q, (torch.per_channel_affine, scales, zero_points, axis))

    return cases(
        {
            "axis_out_of_range": ("Axis 2 of a matrix.", channels(3, 2)),
            "scales_too_few": ("Two scales for three channels.", channels(2, 1)),
            "scheme_unsupported": (
                "Never saved.",
                qtensor(q, (torch.per_tensor_symmetric, 0.5, 0)),
            ),
            "storage_not_quantized": ("A float storage.", qtensor(ramp(2, 3), whole)),
            "size_overrun": ("Three rows on a storage of two.", qtensor(q, whole, (3, 3))),
            "packed_overrun": ("Five 4-bit values in two bytes.", qtensor(packed, whole, (5,))),
        }
    )


def nested():
    def strided(sizes, offsets):
        parts = map(torch.tensor, (sizes, [[1], [1]], offsets))
        return Call(_utils._rebuild_nested_tensor, ramp(5), *parts)

    def gapped(*lengths):
        return njt(ramp(5, 2), [0, 2, 5], lengths=torch.tensor(lengths))

    return cases(
        {
            "jagged_offsets_decrease": ("Offsets go back.", njt(ramp(5, 2), [0, 4, 2, 5])),
            "jagged_offsets_overrun": ("Offset 6 of 5.", njt(ramp(5, 2), [0, 2, 6])),
            "jagged_offset_negative": ("Offset -1.", njt(ramp(5, 2), [-1, 2, 5])),
            "jagged_length_overrun": ("The last item passes the end.", gapped(2, 4)),
            "jagged_length_negative": ("A length of -1.", gapped(2, -1)),
            "jagged_lengths_too_few": ("One length for two items.", gapped(2)),
            "jagged_index_out_of_range": ("No such axis.", njt(ramp(5, 2), [0, 5], _ragged_idx=3)),
            "strided_overrun": ("The last item passes the end.", strided([[2], [4]], [0, 2])),
            "strided_offset_negative": ("Offset -1.", strided([[2], [3]], [-1, 2])),
        }
    )


def meta():
    def blank(dtype, size, stride):
        return Call(_utils._rebuild_meta_tensor_no_storage, dtype, size, stride, False)

    return cases(
        {
            "size_negative": ("A size of -1.", blank(torch.float32, (-1,), (1,))),
            "rank_mismatch": ("Two sizes and one stride.", blank(torch.float32, (2, 3), (1,))),
            "dtype_is_text": ("A string for the dtype.", blank("float32", (2,), (1,))),
        }
    )


def marks():
    def wrapped(state, size=(2,)):
        function, arguments, _ = view(ramp(2), 0, size, (1,)).reduced
        return Call(torch._tensor._rebuild_from_type_v2, function, torch.Tensor, arguments, state)

    no_tensor = Call(torch._tensor._rebuild_from_type_v2, OrderedDict, torch.Tensor, (), {})
    return cases(
        {
            "attribute_data": ("It would replace the values.", wrapped({"data": ramp(2) * 2})),
            "function_makes_no_tensor": ("The wrapped function is OrderedDict.", no_tensor),
            "state_is_number": ("A number for the attributes.", wrapped(7)),
            "state_of_three": ("A state of three parts.", wrapped(({}, {}, {}))),
            "wrapped_overrun": ("The wrapped call is checked too.", wrapped({"a": 1}, (3,))),
        }
    )


def objects():
    function, arguments, state = np.zeros(2, np.float32).__reduce__()
    short = Call(function, *arguments, state=(state[0], (3,), *state[2:]))
    return cases({"numpy_data_short": ("Three elements, and bytes for two.", short)})


def skeleton():
    data = save_skeleton(model())
    cut = data[: payload_offset(data, "data/1")]
    # Turns the key "w" into "v".
    damaged = replaced(data, text("w"), text("v"))
    return cases(
        {
            "truncated": ("Cut at its second storage.", cut),
            "pickle_damaged": ("Only storages lack a CRC; the pickle's is wrong.", damaged),
        }
    )


def containers():
    data, records = save(model()), loose_records()
    plain, deflated = zipped(records), zipped(records, method=zipfile.ZIP_DEFLATED)
    header, entry = local_header(plain, "data/0"), central_entry(plain, "data/0")
    stream = local_header(deflated, "data/0") + 30 + len("archive/data/0")
    other = bytes(len(records["data/0"]))
    twins = zipped(without(records_of(save({"a": ramp(2), "b": ramp(2)})), ".format_version"))
    first = struct.pack("<I", local_header(twins, "data/0"))

    def both_headers(local_field, new):
        return patched(patched(plain, header + local_field, new), entry + local_field + 2, new)

    # This inflates to a byte more than the size and CRC that its headers give.
    true = records["data/0"]
    overlong = zipped(records | {"data/0": true + b"!"}, method=zipfile.ZIP_DEFLATED)
    for at in local_header(overlong, "data/0") + 14, central_entry(overlong, "data/0") + 16:
        overlong = patched(overlong, at, struct.pack("<I", zlib.crc32(true)))
        overlong = patched(overlong, at + 8, struct.pack("<I", len(true)))

    zips = {
        "deflate_long": ("It inflates to a byte too many.", overlong),
        "empty_file": ("No bytes.", b""),
        "text_file": ("Not a checkpoint.", b"<html>404 Not Found</html>\n"),
        "truncated_by_one": ("The last byte is missing.", data[:-1]),
        "truncated_directory": ("No directory.", data[: central_entry(data, "data.pkl")]),
        "truncated_storage": ("Cut inside a storage.", data[: payload_offset(data, "data/0") + 5]),
        "leading_bytes": ("Bytes before the first header.", b"junk" + data),
        "no_pickle": ("No data.pkl.", rewritten(data, {"data.pkl": None})),
        "byteorder_unknown": ("Neither little nor big.", rewritten(data, {"byteorder": b"middle"})),
        "storage_crc": ("A changed byte.", patched(data, payload_offset(data, "data/0"), b"\1")),
        "pickle_crc": ("A changed key.", replaced(data, text("w"), text("v"))),
        "duplicate_name": (
            "Two records of one name.",
            zipped([*records.items(), ("data/0", other)]),
        ),
        "duplicate_by_case": ("Names that differ in case.", zipped(records | {"DATA/0": other})),
        "local_name_differs": ("The two headers disagree.", patched(plain, header + 43, b"7")),
        "local_signature": ("No header where one should be.", patched(plain, header, b"XX")),
        "offset_past_end": ("A header past the end.", patched(plain, entry + 42, b"\0\0\0\1")),
        "records_overlap": (
            "Two entries point to one record.",
            patched(twins, central_entry(twins, "data/1") + 42, first),
        ),
        "encrypted": ("The encryption flag.", both_headers(6, b"\1\0")),
        "method_unknown": ("Compression method 77.", both_headers(8, b"\x4d\0")),
        "deflate_damaged": ("An invalid block type.", patched(deflated, stream, b"\xff")),
    }
    legacy = save_legacy(model())
    parts, rest = legacy_pickles(legacy)
    head = b"".join(parts)
    one_more = pickle.dumps([*pickle.loads(parts[4]), "7"], 2)
    streams = {
        "legacy_key_unused": (
            "A key that the structure lacks.",
            b"".join(parts[:4]) + one_more + rest + struct.pack("<q", 0),
        ),
        "legacy_truncated": ("The last byte is missing.", legacy[:-1]),
        "legacy_no_data": ("It ends after the pickles.", head),
        "legacy_count": ("A count unlike the pickle's.", head + struct.pack("<q", 1) + rest[8:]),
        "legacy_version": ("Version 1002.", replaced(legacy, b"\x02M\xe9\x03.", b"\x02M\xea\x03.")),
        "legacy_key_unlisted": ("Storages with no data.", b"".join(parts[:4]) + b"\x80\x02]."),
    }
    return cases(zips | streams)
