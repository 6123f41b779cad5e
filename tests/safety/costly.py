"""Files of under 1 MiB that are built to take time or memory, with what must become of each."""

import bz2
import functools
import gzip
import itertools
import lzma
import struct
import zipfile
import zlib

from tests.support.archives import zipped
from tests.support.opcodes import (
    CANARY,
    LOAD_FROM_BYTES,
    call,
    checkpoint,
    dense,
    get,
    keep,
    legacy,
    legacy_storage,
    name,
    put,
    records_of,
    storage,
    table,
    tuple_of,
    value,
    whole,
)
from tests.support.samples import DISTRIBUTED, SAMPLES

ROOM = (1 << 20) - 2048
COSTLY = {}
"""name -> a function that makes the file, its outcome, and the operation that it strains.

An outcome is "ok", an error's class or, for a `LimitError`, the field that it names.
"""

FOREIGN = name(f"{CANARY}.Thing")
MERSENNE = (1 << 61) - 1  # integers that differ by this have one hash


def fill(head, unit, tail=b""):
    """`unit` as many times as there is room for."""
    return head + unit * ((ROOM - len(head) - len(tail)) // len(unit)) + tail


def listed(head, unit):
    return fill(head + b"(", unit, b"l")


def case(label, expected, make, *storages, operation="load"):
    COSTLY[label] = (lambda: checkpoint(make(), *storages)), expected, operation


def doubled(levels, bottom=b"K\x01"):
    """A tuple whose halves are one object, at every level."""
    return bottom + b"2\x86" * levels


def names(count):
    return [f"k{number}" for number in range(count)]


def one_probe_path(bits=17):
    """Integers with different hashes that lie end to end on the path that a dict searches."""
    mask, slot, path = (1 << bits) - 1, 1, [1]
    while len(path) < 0.6 * mask:
        slot = (5 * slot + 1) & mask
        path.append(slot)
    early = set(path[:20000])
    for key in itertools.count(mask + 1):
        slot, perturb = key & mask, key
        while slot in early and perturb:
            perturb >>= 5
            slot = (5 * slot + perturb + 1) & mask
        if slot in early:
            return path, key


def _crowded_dict():
    path, straggler = one_probe_path()
    head = keep(value(straggler)) + b"}(" + b"".join(value(key) + b"N" for key in path)
    return fill(head, get(0) + b"N", b"u")


def _many_names():
    parts = [value(f"{CANARY}\U0001f424{number}".ljust(2000, "x")) for number in range(200)]
    pairs = itertools.product(range(200), repeat=2)
    return keep(*parts) + b"(" + b"".join(get(a) + get(b) + b"\x93" for a, b in pairs) + b"l"


def _long_strings_in_keys():
    text = value("x" * 200_000)
    twins = [tuple_of(*[get(index)] * 1000) for index in (0, 1)]
    return fill(keep(text, text, *twins) + b"}(", get(2) + b"N" + get(3) + b"N", b"u")


def _nested_frozensets():
    def level(members, turn):
        return b"(" + b"".join(members[turn:] + members[:turn]) + b"\x91"

    def twin(turn):
        shared = [value(MERSENNE * n) for n in range(1, 30)]
        inner = [level([*shared, value(MERSENNE * n)], turn) for n in range(30, 60)]
        return level(inner, turn)

    return fill(keep(twin(0), twin(15)) + b"}(", get(0) + b"N" + get(1) + b"N", b"u")


# Declared sizes
for _code, _width in {b"X": 4, b"T": 4, b"B": 4, b"\x8b": 4, b"\x8d": 8, b"\x8e": 8}.items():
    case(f"length_{_code.hex()}", "CorruptError", lambda c=_code, w=_width: c + b"\xff" * w)
case("length_of_bytearray", "CorruptError", lambda: b"\x96" + b"\xff" * 8)
case("length_of_frame", "CorruptError", lambda: b"\x95" + b"\xff" * 8 + b"N")
case("bytearray_of_count", "CorruptError", lambda: call("builtins.bytearray", 1 << 40))
case("bytes_of_count", "CorruptError", lambda: call("builtins.bytes", 1 << 40))
case("set_of_range", "CorruptError", lambda: call("builtins.set", value(range(1 << 40))))
case("storage_count", "CorruptError", lambda: storage(1 << 60))
case("memo_index", "ok", lambda: b"N" + put(0xFFFFFFFF))
case("memo_index_as_text", "ok", lambda: b"Np" + b"9" * 20 + b"\n")
case("line_of_digits", "integer_bytes", lambda: fill(b"L", b"9", b"\n"))
case("line_of_a_name", "name_bytes", lambda: fill(b"c", b"x", b"\nx\n"))
case("long_integer", "integer_bytes", lambda: b"\x8b" + struct.pack("<I", ROOM) + b"1" * ROOM)

# As many of the cheapest things as fit
case("many_marks", "ok", lambda: fill(b"", b"(", b"N"))
case("many_scattered_entries", "ok", lambda: fill(b"N" + put(9), b"\x94"))
case("many_lists", "steps", lambda: listed(b"", b"]"))
case("many_sets", "steps", lambda: listed(b"", b"\x8f"))
case("many_tuple_chains", "steps", lambda: listed(b"", b"N" + b"\x85" * 200))
case("many_copies_of_a_list", "ok", lambda: fill(b"(]", b"2", b"l"))
case("many_copies_of_a_tensor", "steps", lambda: fill(b"(" + dense(), b"2", b"l"), operation="open")
case("many_objects", "steps", lambda: listed(keep(FOREIGN), get(0) + b")R"))
case("many_calls_of_calls", "depth", lambda: fill(FOREIGN, b")R"))
case("many_items", "ok", lambda: fill(b"}", b"NNs"))
case("many_quoted_strings", "ok", lambda: listed(b"", b"S''\n"))
case("many_globals", "steps", lambda: listed(b"", b"c\n\n"))
case("many_foreign_names", "repeated_bytes", _many_names)

# Depth
case("deep_tuple", "depth", lambda: fill(b"N", b"\x85"))
case("deep_tuple_as_key", "depth", lambda: b"}N" + b"\x85" * 100_000 + b"Ns")
case("deep_list", "depth", lambda: b"]" * 100_000 + b"a" * 99_999)
case("deep_frozenset", "depth", lambda: b"(" * 100_000 + b"\x91" * 100_000)
case("deep_object", "depth", lambda: (FOREIGN + b")R") * 20_000 + b"b" * 19_999)
case("list_in_itself", "ok", lambda: b"]2a", operation="save")

# Sharing
case("doubled_tuple", "unfolded_nodes", lambda: doubled(60))
case("doubled_tuple_as_key", "key_nodes", lambda: b"}" + doubled(60) + b"Ns")
case("doubled_tuple_in_a_set", "key_nodes", lambda: b"\x8f(" + doubled(60) + b"\x90")
case("doubled_tuple_in_an_error", "CorruptError", lambda: call("torch.Size", doubled(60), 1))
case("doubled_tuple_as_shape", "CorruptError", lambda: dense(doubled(60)))
case("doubled_tuple_of_tensors", "ok", lambda: doubled(24, dense()), operation="open")
case(
    "long_name_over_many_tensors",
    "repeated_bytes",
    lambda: b"}" + value("x" * 500_000) + b"(" + dense() + b"2" * 100_000 + b"ls",
    operation="open",
)
case(
    "shared_slotted_state",
    "ok",
    lambda: (
        keep(FOREIGN, b"}" + value("w") + dense() + b"s" + value(dict.fromkeys(names(50_000))))[:-3]
        + b"\x86"
        + put(1)
        + b"0("
        + (get(0) + b")R" + get(1) + b"b")
        + b"2" * 2500
        + b"l"
    ),
    operation="open",
)

# One large argument, used again and again
for _label, _function, _argument in [
    ("bytes", "_codecs.encode", lambda: ("x" * 500_000, "latin1")),
    ("bytearray", "builtins.bytearray", lambda: (b"x" * 500_000,)),
    ("set", "builtins.set", lambda: (list(range(60_000)),)),
    ("counter", "collections.Counter", lambda: (dict.fromkeys(names(30_000)),)),
    ("ordered_dict", "collections.OrderedDict", lambda: (dict.fromkeys(names(30_000)),)),
    ("size", "torch.Size", lambda: ([1] * 200_000,)),
]:
    case(
        f"repeated_{_label}",
        "steps",
        lambda f=_function, a=_argument: listed(keep(name(f), value(a())), b"h\0h\1R"),
    )
case(
    "repeated_device",
    "steps",
    lambda: listed(keep(name("torch.device"), value(("cuda", 1))), b"h\0h\1R"),
)
case(
    "repeated_tensor",
    "steps",
    lambda: listed(keep(dense((1,) * 32, (1,) * 32)[:-1])[:-3] + b"q\x010q\x000", b"h\0h\1R"),
)
case(
    "repeated_storage",
    "ok",
    lambda: listed(keep(storage()[:-1]), b"h\0Q"),
)

# Keys
case(
    "colliding_integers",
    "key_collisions",
    lambda: b"}(" + b"".join(value(MERSENNE * n) + b"N" for n in range(60_000)) + b"u",
)
case(
    "colliding_tuples",
    "key_collisions",
    lambda: call("builtins.set", list(itertools.product((-1, -2), repeat=12))),
)
case(
    "number_among_colliding_keys",
    "steps",
    lambda: fill(
        b"}(" + b"".join(value(MERSENNE * n) + b"N" for n in range(1, 500)), b"K\0N", b"u"
    ),
)
case(
    "copies_of_colliding_keys",
    "steps",
    lambda: listed(
        keep(name("collections.Counter"), value(({MERSENNE * n: 0 for n in range(1000)},))),
        b"h\0h\1R",
    ),
)
case("crowded_dict", "steps", _crowded_dict)
case(
    "equal_long_keys",
    "steps",
    lambda: fill(keep(*[value("x" * 250_000)] * 2) + b"}(" + get(0) + b"N", get(1) + b"N", b"u"),
)
case("long_strings_in_keys", "steps", _long_strings_in_keys)
case(
    "long_integers_in_keys",
    "steps",
    lambda: fill(keep(value(1 << 8000), tuple_of(*[get(0)] * 1000)) + b"}(", get(1) + b"N", b"u"),
)
case("nested_frozensets", "steps", _nested_frozensets)
case("one_tuple_key_again", "steps", lambda: fill(b"}(", b")N", b"u"))

# Few bytes that are viewed as many
HUGE = 1 << 40
ZERO = struct.pack("<q", 0)


def expanded(*shape):
    return dense(shape, (0,) * len(shape), 0, storage(1, kind="Long"))


def sparse(layout, *parts):
    kind = call("torch.serialization._get_layout", f"torch.{layout}")
    return call("torch._utils._rebuild_sparse_tensor", kind, tuple_of(*parts))


def size(*sizes):
    return call("torch.Size", sizes)


def _wrapped_in_wrappers():
    from_type, rebuild = "torch._tensor._rebuild_from_type_v2", "copyreg._reconstructor"
    head = keep(name(from_type), name(rebuild), FOREIGN)
    return head + b"h\0" + b"(h\1h\2(h\0h\2" * 5000 + b")" + b"tNt" * 5000 + b"R"


def _many_scans_of_one_index():
    count = 1 << 15
    indices = dense((1, count), (1, 1), 0, storage(count, kind="Long"))
    values = dense((count,), (0,), 0, storage(count, kind="Long"))
    function, arguments = sparse("sparse_coo", indices, values, size(1))[:-1].split(b"(", 1)
    return keep(function, b"(" + arguments) + b"(" + b"h\0h\1R" * 15_000 + b"l"


case("expanded_view", "ok", lambda: expanded(HUGE), ZERO)
case(
    "expanded_negated_view", "ok", lambda: expanded(HUGE)[:-2] + value({"neg": True}) + b"tR", ZERO
)
case(
    "overlapping_negated_view",
    "ok",
    lambda: dense((30_000,) * 3, (1, 1, 1), 0, storage(90_000), {"neg": True}),
    bytes(360_000),
)
case(
    "expanded_coo_indices",
    "repeated_bytes",
    lambda: sparse("sparse_coo", expanded(1, HUGE), expanded(HUGE), size(1)),
    ZERO,
)
case(
    "expanded_coo_indices_within_the_limit",
    "repeated_bytes",
    lambda: sparse("sparse_coo", expanded(1, 1 << 28), expanded(1 << 28), size(1)),
    ZERO,
)
case(
    "expanded_csr_rows",
    "repeated_bytes",
    lambda: sparse(
        "sparse_csr", expanded(1 << 28), expanded(0), expanded(0), size((1 << 28) - 1, 1)
    ),
    ZERO,
)
case(
    "expanded_nested_sizes",
    "repeated_bytes",
    lambda: call(
        "torch._utils._rebuild_nested_tensor",
        dense((1,), (1,), 0, storage(1, kind="Long")),
        *[expanded(1 << 27, 1)] * 2,
        expanded(1 << 27),
    ),
    ZERO,
)
case("many_scans_of_one_index", "repeated_bytes", _many_scans_of_one_index, bytes(8 << 15))
case("wrapped_in_wrappers", "CorruptError", _wrapped_in_wrappers)
case(
    "repeated_nested_file",
    "steps",
    lambda: listed(keep(name(LOAD_FROM_BYTES), value((legacy_storage(),))), b"h\0h\1R"),
)
case(
    "repeated_numpy_dtype",
    "steps",
    lambda: listed(
        keep(name("numpy.dtype"), value(("f4", 0, 1)), value((3, "<", *[None] * 3, -1, -1, 0))),
        b"h\0h\1Rh\2b",
    ),
)
case(
    "long_chain_of_lookups",
    "depth",
    lambda: (
        keep(name("builtins.getattr"), value("x")) + b"h\0" * 9000 + FOREIGN + b"h\1\x86R" * 9000
    ),
)


# Other formats
def _distributed(change):
    """The distributed fixture, with more opcodes run on its metadata's state."""
    metadata = DISTRIBUTED[".metadata"]
    assert metadata.endswith(b"ub.")
    return zipped({**DISTRIBUTED, ".metadata": metadata[:-3] + change + b"ub."})


def _long_path():
    text = value("x" * 100_000)
    entry = FOREIGN + b")R"
    place = entry + value({"relative_path": "__0_0.distcp", "offset": 1, "length": 8}) + b"b"
    index = entry + b"}" + value("fqn") + text + b"sb"
    return _distributed(
        value("state_dict_metadata") + b"}" + text + entry + b"s"
        + value("storage_data") + b"}" + index + place + b"s"
        + value("planner_data") + b"}" + text + b"(" + text + b"2" * 100_000 + b"ts"
    )  # fmt: skip


def _expanded_chunk():
    count = 3 << 27
    chunk = checkpoint(expanded(count), ZERO)

    def record(**fields):
        return FOREIGN + b")R" + table(**fields) + b"b"

    entry = record(
        size=size(count),
        properties=record(dtype=name("torch.int64")),
        chunks=b"(" + record(offsets=size(0), sizes=size(count)) + b"l",
    )
    place = record(relative_path=value("data"), offset=value(0), length=value(len(chunk)))
    places = b"}" + record(fqn=value("w"), offset=size(0)) + place + b"s"
    metadata = record(state_dict_metadata=table(w=entry), storage_data=places)
    return zipped({".metadata": whole(metadata), "data": chunk})


def _safetensors(header):
    return len(header).to_bytes(8, "little") + header


def _npz(descr, shape):
    header = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    return zipped({"a.npy": b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header})


def _understated(method):
    """A record that says it holds six floats, and inflates to 64 MiB."""
    file = bytearray(zipped(records_of(whole(dense()), bytes(64 << 20)), method))
    return bytes(file.replace(struct.pack("<I", 64 << 20), struct.pack("<I", 24)))


def _greedy_xz():
    filters = [{"id": lzma.FILTER_LZMA2, "dict_size": 4096}]
    file = bytearray(lzma.compress(SAMPLES["legacy"], filters=filters))
    file[16] = 40  # the first block asks for a dictionary of 4 GiB
    file[20:24] = struct.pack("<I", zlib.crc32(file[12:20]))
    return bytes(file)


def _greedy_lzma_records():
    properties = b"\x05\0\x5d"
    return SAMPLES["zip_lzma"].replace(properties + b"\0\0\x80\0", properties + b"\xff" * 4)


def _nested(wrap, levels):
    return functools.reduce(lambda inner, _: wrap(inner), range(levels), SAMPLES["zip"])


def _many_empty_tensors():
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    return _safetensors(b"{" + b",".join(entry % number for number in range(18_000)) + b"}")


_FILES = {
    "legacy_many_lists": (lambda: legacy(listed(b"", b"]")), "steps"),
    "legacy_long_string": (lambda: legacy(b"\x8e" + b"\xff" * 7 + b"\x7f"), "CorruptError"),
    "plain_pickle_deep": (lambda: whole(b"]" * 100_000 + b"a" * 99_999), "depth"),
    "torchscript_many_lists": (
        lambda: zipped({**records_of(whole(listed(b"", b"]"))), "archive/constants.pkl": b")."}),
        "CorruptError",
    ),
    "distributed_long_path": (_long_path, "ok"),
    "distributed_expanded_chunk": (_expanded_chunk, "repeated_bytes"),
    "safetensors_length": (lambda: b"\xff" * 4 + bytes(4) + b'{"a":1}', "CorruptError"),
    "safetensors_deep": (lambda: _safetensors(fill(b'{"a":', b"[")), "CorruptError"),
    "safetensors_long_number": (lambda: _safetensors(fill(b'{"a":', b"9", b"}")), "CorruptError"),
    "safetensors_many_tables": (
        lambda: _safetensors(fill(b'{"a":[', b"{},", b"0]}")),
        "CorruptError",
    ),
    "safetensors_many_tensors": (_many_empty_tensors, "ok"),
    "npz_shape": (lambda: _npz("<f4", (HUGE,)), "CorruptError"),
    "npz_empty_strings": (lambda: _npz("<U0", (1 << 29,)), "ok"),
    "zip_many_records": (
        lambda: zipped({f"{n}/": b"" for n in range(11_000)}),
        "NotACheckpointError",
    ),
    "zip_many_folders": (
        lambda: zipped({f"{n}{'/a' * 31}": b"" for n in range(4500)}),
        "steps",
    ),
    "zip_in_zips": (lambda: _nested(lambda inner: zipped({"a.pt": inner}), 200), "nested_files"),
    "gzip_in_gzips": (lambda: _nested(gzip.compress, 200), "nested_files"),
    "gzip_many_members": (lambda: fill(b"", gzip.compress(b"")), "NotACheckpointError"),
    "bzip2_many_members": (lambda: fill(b"", bz2.compress(b"")), "steps"),
    "xz_many_members": (lambda: fill(b"", lzma.compress(b"")), "NotACheckpointError"),
    "xz_dictionary": (_greedy_xz, "CorruptError"),
    "zip_lzma_dictionary": (_greedy_lzma_records, "ok"),
    "deflate_understated": (lambda: _understated(zipfile.ZIP_DEFLATED), "CorruptError"),
}
COSTLY |= {label: (*entry, "load") for label, entry in _FILES.items()}
