"""Everything in a checkpoint that is not a tensor."""

from collections import Counter, OrderedDict

import torch

from .tools import (
    Items,
    derived,
    ramp,
    respelled,
    save,
    saved,
    text,
    with_options,
    with_pickle,
)


def values():
    plain = {
        "none": ("Nothing at all.", None),
        "bools": ("Booleans are not integers.", [True, False, 1, 0]),
        "ints": ("Each integer opcode's edges.", [0, 255, 256, 65535, 65536, -1, 2**31 - 1]),
        "ints_long": ("LONG1.", [2**31, -(2**31), -(2**31) - 1, 2**63, -(2**63), 2**64, 10**30]),
        "ints_largest": ("The ends of LONG1.", [2**2039 - 1, -(2**2039)]),
        "floats": ("BINFLOAT is big-endian.", [0.1, -2.5, 1.0, 1e300, 5e-324]),
        "floats_special": ("Signed zero too.", [float("inf"), -float("inf"), float("nan"), -0.0]),
        "complex": ("A call of builtins.complex.", [1.5 - 2j, complex(-0.0, float("inf"))]),
        "strings": ("Empty, ASCII and beyond.", ["", "weights", "é", "重み", "🙂"]),
        "string_controls": ("Controls are data.", "line\nnul\0esc\x1b[0m\\\"'"),
        "string_surrogate": ("A lone surrogate, as three bytes.", "a\ud800b"),
        "string_long": ("More than 255 bytes.", "0123456789" * 30),
        "string_aliases": ("Text shared with a persistent id.", ["storage", "cpu", ramp(1), "cpu"]),
        "bytes": ("Through _codecs.encode.", [b"abc", bytes(range(256))]),
        "bytearray": ("Full and empty.", [bytearray(b"\x00\xffab"), bytearray()]),
        "empty_containers": ("One of each.", [[], (), {}, set(), OrderedDict()]),
        "list_single": ("APPEND, not APPENDS.", [7]),
        "list_1001": ("Two batches of APPENDS.", [None] * 1000 + [1]),
        "tuples": ("Each tuple opcode.", [(1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)]),
        "dict_single": ("SETITEM, not SETITEMS.", {"key": 1}),
        "dict_order": ("Insertion order, not sorted.", {"zz": 1, "aa": 2, "mm": 3}),
        "dict_keys": ("Keys of many types.", {1: 1, "1 ": 2, 2.5: 3, None: 4, (1, 2): 5, b"k": 6}),
        "dict_1000": ("A full batch, then an empty one.", dict.fromkeys(range(1000))),
        "dict_tensor_key": ("A tensor as a key.", {ramp(2): "value"}),
        "ordered_dict": ("With no attributes.", OrderedDict(bb=1, aa=ramp(1))),
        "counter": ("As in MultiStepLR.", Counter({30: 1, 80: 2})),
        "set": ("A call of builtins.set.", {40, 3, 8, 1000, (1, 2)}),
        "frozenset": ("A call that weights_only refuses.", frozenset({3, 40})),
        "ranges": ("Nor does it take these.", [range(1, 9, 2), slice(None, 4), ...]),
        "size": ("torch.Size is not a tuple.", [torch.Size([2, 3]), torch.Size([]), (2, 3)]),
        "devices": ("With and without an index.", [torch.device("cpu"), torch.device("cuda", 1)]),
        "dtypes": ("Bare globals.", [torch.float32, torch.bfloat16, torch.uint16, torch.qint8]),
        "dtypes_placeholder": ("Types that no tensor is saved in.", [torch.int4, torch.uint1]),
        "layouts": ("Calls of _get_layout.", [torch.strided, torch.sparse_coo, torch.sparse_bsc]),
        "qschemes": ("Bare globals.", [torch.per_tensor_affine, torch.per_channel_symmetric]),
    }
    for name, (about, value) in plain.items():
        yield saved(name, about, value)
    yield from _keys()
    yield from _graphs()
    yield from _spellings()


def _keys():
    unequal = ["k", b"k", 2**53 + 1, float(2**53), None, 0, (), ramp(1), ramp(1)]
    tree = {key: number for number, key in enumerate(unequal)}
    yield saved("dict_keys_unequal", "Keys that are nearly equal.", tree)
    keys = [1, "k", 0.0, (2, 3), True, "k", -0.0, torch.Size([2, 3]), 1.0, (2.0, 3), 1 + 0j]
    pairs = [(key, number) for number, key in enumerate(keys)]
    data = save(Items(OrderedDict, pairs))
    about = "Of equal keys, the first stays, with the last one's value."
    yield derived("dict_keys_equal", about, data, OrderedDict(pairs))


def _graphs():
    deep = 1
    for _ in range(30):
        deep = [deep]
    yield saved("nesting_30", "Thirty lists deep.", deep)
    shared = [1, 2]
    yield saved("shared_list", "One list in two places.", {"a": shared, "b": shared})
    loop = [1]
    loop.append(loop)
    yield saved("cycle_list", "A list that holds itself.", loop)
    parent = {"w": ramp(2)}
    parent["child"] = {"parent": parent}
    yield saved("cycle_dict", "A child that points to its parent.", parent)


def _spellings():
    empty = with_pickle(b"\x80\x02c_codecs\nencode\n" + text("") + text("latin1") + b"\x86R.")
    yield derived("bytes_empty", "The form that weights_only loads.", empty, b"")
    call = with_pickle(b"\x80\x02c__builtin__\nbytes\nq\x00)Rq\x01.")
    yield derived("bytes_empty_call", "What torch writes, and weights_only refuses.", call, b"")
    tree = {"name": ramp(2)}
    data = save(tree)
    short = respelled(data, text("name"), b"U\x04name")
    yield derived("python2_string", "SHORT_BINSTRING, from Python 2.", short, tree)
    yield derived("no_proto", "PROTO is optional.", respelled(data, b"\x80\x02}", b"}"), tree)
    renamed = respelled(save({1, 2}), b"c__builtin__\n", b"cbuiltins\n")
    yield derived("builtins_module", "builtins and __builtin__ are one module.", renamed, {1, 2})
    pairs = b"\x80\x02ccollections\nOrderedDict\n](](K\x01K\x02e](K\x03K\x04ee\x85R."
    about = "Items as an argument, from Python 2."
    yield derived("ordered_dict_argument", about, with_pickle(pairs), OrderedDict({1: 2, 3: 4}))
    sparse_memo = with_pickle(b"\x80\x02]q\xc8(" + text("ab") + b"r\x00\x01\0\0j\x00\x01\0\0e.")
    yield derived("memo_gaps", "Memo indices need not be dense.", sparse_memo, ["ab", "ab"])
    tree = {"w": ramp(2, 2), "n": 300, "on": True, "set": {1, 2}, "raw": b"\xff\x00"}
    for protocol in (1, 3, 4, 5):
        data = save(tree, pickle_protocol=protocol)
        yield with_options(f"protocol_{protocol}", f"pickle_protocol={protocol}.", data, tree)
    tree = {"w": ramp(2)}
    about = "Protocol 3 with no bytes value, which weights_only loads."
    yield with_options("protocol_3_plain", about, save(tree, pickle_protocol=3), tree)
