"""Files of under 1 MiB that are built to take time or memory, with what must become of each."""

import itertools
import struct

from .pickles import CANARY, call, checkpoint, dense, get, keep, name, put, storage, tuple_of, value

ROOM = (1 << 20) - 2048
COSTLY = {}
"""name -> (a function that makes the file, "ok" or an error's class or a field of `Limits`)."""

FOREIGN = name(f"{CANARY}.Thing")
MERSENNE = (1 << 61) - 1  # integers that differ by this have one hash


def fill(head, unit, tail=b""):
    """`unit` as many times as there is room for."""
    return head + unit * ((ROOM - len(head) - len(tail)) // len(unit)) + tail


def listed(head, unit):
    return fill(head + b"(", unit, b"l")


def case(label, expected, make, *storages):
    COSTLY[label] = (lambda: checkpoint(make(), *storages)), expected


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
case("many_nones", "ok", lambda: listed(b"", b"N"))
case("many_memo_entries", "ok", lambda: fill(b"N", b"\x94"))
case("many_scattered_entries", "ok", lambda: fill(b"N" + put(9), b"\x94"))
case("many_lists", "object_bytes", lambda: listed(b"", b"]"))
case("many_dicts", "object_bytes", lambda: listed(b"", b"}"))
case("many_sets", "object_bytes", lambda: listed(b"", b"\x8f"))
case("many_tuples", "object_bytes", lambda: listed(b"", b"N\x85"))
case("many_tuple_chains", "object_bytes", lambda: listed(b"", b"N" + b"\x85" * 200))
case("many_references", "ok", lambda: listed(b"", b"]222"))
case("many_copies_of_a_list", "ok", lambda: fill(b"(]", b"2", b"l"))
case("many_copies_of_a_tensor", "repeated_bytes", lambda: fill(b"(" + dense(), b"2", b"l"))
case("many_objects", "object_bytes", lambda: listed(keep(FOREIGN), get(0) + b")R"))
case("many_calls_of_calls", "object_bytes", lambda: fill(FOREIGN, b")R"))
case("many_items", "ok", lambda: fill(b"}", b"NNs"))
case("many_quoted_strings", "ok", lambda: listed(b"", b"S''\n"))
case("many_characters", "ok", lambda: listed(b"", value("x")))
case("many_globals", "ok", lambda: listed(b"", b"c\n\n"))
case("many_foreign_names", "repeated_bytes", _many_names)

# Depth
case("deep_tuple", "object_bytes", lambda: fill(b"N", b"\x85"))
case("deep_tuple_as_key", "key_nodes", lambda: b"}N" + b"\x85" * 100_000 + b"Ns")
case("deep_list", "depth", lambda: b"]" * 100_000 + b"a" * 99_999)
case("deep_frozenset", "depth", lambda: b"(" * 100_000 + b"\x91" * 100_000)
case("deep_object", "depth", lambda: (FOREIGN + b")R") * 20_000 + b"b" * 19_999)
case("list_in_itself", "ok", lambda: b"]2a")

# Sharing
case("doubled_tuple", "unfolded_nodes", lambda: doubled(60))
case("doubled_tuple_as_key", "key_nodes", lambda: b"}" + doubled(60) + b"Ns")
case("doubled_tuple_in_a_set", "key_nodes", lambda: b"\x8f(" + doubled(60) + b"\x90")
case("doubled_tuple_in_an_error", "CorruptError", lambda: call("torch.Size", doubled(60), 1))
case("doubled_tuple_as_shape", "CorruptError", lambda: dense(doubled(60)))
case("doubled_tuple_of_tensors", "repeated_bytes", lambda: doubled(24, dense()))
case(
    "long_name_over_many_tensors",
    "repeated_bytes",
    lambda: b"}" + value("x" * 500_000) + b"(" + dense() + b"2" * 100_000 + b"ls",
)
case(
    "shared_slotted_state",
    "repeated_bytes",
    lambda: (
        keep(FOREIGN, b"}" + value("w") + dense() + b"s" + value(dict.fromkeys(names(50_000))))[:-3]
        + b"\x86"
        + put(1)
        + b"0("
        + (get(0) + b")R" + get(1) + b"b")
        + b"2" * 2500
        + b"l"
    ),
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
        "repeated_bytes",
        lambda f=_function, a=_argument: listed(keep(name(f), value(a())), b"h\0h\1R"),
    )
case(
    "repeated_device",
    "object_bytes",
    lambda: listed(keep(name("torch.device"), value(("cuda", 1))), b"h\0h\1R"),
)
case(
    "repeated_tensor",
    "repeated_bytes",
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
case("crowded_dict", "repeated_bytes", _crowded_dict)
case(
    "equal_long_keys",
    "repeated_bytes",
    lambda: fill(keep(*[value("x" * 250_000)] * 2) + b"}(" + get(0) + b"N", get(1) + b"N", b"u"),
)
case("long_strings_in_keys", "repeated_bytes", _long_strings_in_keys)
case(
    "long_integers_in_keys",
    "repeated_bytes",
    lambda: fill(keep(value(1 << 8000), tuple_of(*[get(0)] * 1000)) + b"}(", get(1) + b"N", b"u"),
)
case("nested_frozensets", "repeated_bytes", _nested_frozensets)
case("one_tuple_key_again", "ok", lambda: fill(b"}(", b")N", b"u"))
