"""The opcode interpreter, against the standard library on plain values and against misuse."""

import itertools
import pickle
import pickletools
from collections import Counter, OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from ptfmt._limits import Budget
from ptfmt._pickling.read import hashing
from tests.support.archives import zipped
from tests.support.opcodes import (
    CANARY,
    call,
    checkpoint,
    dense,
    get,
    legacy,
    name,
    put,
    records_of,
    storage,
    value,
)

PROTOCOLS = range(6)

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**4000), 2**4000),
    st.floats(allow_nan=False),
    st.text(st.characters(exclude_categories=()) | st.sampled_from("\\\n\r\0\x1a'\"u")),
    st.binary(),
)
keys = st.recursive(scalars, lambda inner: st.tuples(inner, inner) | st.frozensets(inner))
plain_values = st.recursive(
    keys | st.complex_numbers(allow_nan=False) | st.binary().map(bytearray) | st.sets(keys),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: items * 2),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(OrderedDict),
        st.lists(keys).map(Counter),
    ),
    max_leaves=12,
)


def load_pickle(pickled):
    return ptfmt.load(zipped(records_of(pickled)))


def picture(item, seen=None):
    """Types, values, order and the sharing of whatever can change."""
    seen = {} if seen is None else seen
    if isinstance(item, (list, dict, set, bytearray)):
        if id(item) in seen:
            return "same as", seen[id(item)]
        seen[id(item)] = len(seen)
    if isinstance(item, (set, frozenset)):
        return type(item), sorted(repr(picture(member, seen)) for member in item)
    if isinstance(item, dict):
        return type(item), [(picture(k, seen), picture(v, seen)) for k, v in item.items()]
    if isinstance(item, (list, tuple)):
        return type(item), [picture(member, seen) for member in item]
    return type(item), repr(item)


@given(plain_values)
def test_every_protocol_reads_as_the_standard_library_reads_it(plain):
    for protocol in PROTOCOLS:
        pickled = pickle.dumps(plain, protocol)
        expected = picture(pickle.loads(pickled))
        assert picture(load_pickle(pickled)) == expected
        assert picture(load_pickle(pickletools.optimize(pickled))) == expected


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_cycles(protocol):
    inner = []
    outer = (inner, {"inner": inner}, 1, 2)
    inner += [outer, (inner,)]
    pickled = pickle.dumps(outer, protocol)
    assert picture(load_pickle(pickled)) == picture(pickle.loads(pickled))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_stream_is_read_across_its_refills(protocol):
    """A legacy file's pickle has no stated length, so it is fetched as it is needed."""
    plain = [[n, n / 7, "é" * (n % 300), str(n).encode() * (n % 9)] for n in range(1500)]
    plain += ["x" * 70_000, set(range(-700, 700)), {(n, -n): n << 70 for n in range(700)}]
    assert ptfmt.load(legacy(pickle.dumps(plain, protocol)[:-1])) == plain


@pytest.mark.parametrize(
    "body",
    [
        b"(I01\nI00\nI1\nI-7\nL12L\nL-5\nF-inf\nF1e-320\nt",
        b"(S'a\\n\\x41\\101\\\\\\''\nS\"it's\"\nU\x02hiT\x01\0\0\0xt",
        b"(Va\\u000a\xe9\\U0001f424\n\x8d\x01\0\0\0\0\0\0\0x\x8e\x01\0\0\0\0\0\0\0xt",
        b"(\x8a\0\x8a\x01\xff\x8b\x02\0\0\0\0\x80J\xff\xff\xff\xffM\xff\xfft",
        b"(K\1K\2" + b"0(K\3" + b"1(0" + b"2t",
        b"(K\1p1\nK\2p7\nK\3p1\ng1\ng7\nt",
        b"(K\1q\1K\2\x94h\1t",  # MEMOIZE goes by the number of entries, whatever their indices
        b"(K\1q\5K\2\x94h\1h\5t",
        b"(K\1K\2K\1K\3d",
        b"K\1K\2",
    ],
)
def test_spellings_that_python_3_does_not_write(body):
    assert picture(load_pickle(body + b".")) == picture(pickle.loads(body + b"."))


def test_every_byte_that_is_no_opcode_is_refused():
    known = {ord(opcode.code) for opcode in pickletools.opcodes}
    for code in set(range(256)) - known:
        with pytest.raises(ptfmt.CorruptError, match=f"0x{code:02x} is not a pickle opcode"):
            ptfmt.load(checkpoint(b"N" + bytes([code])))


def test_every_opcode_that_needs_a_stack_refuses_an_empty_one():
    for opcode in pickletools.opcodes:
        if opcode.stack_before and opcode.arg is None and opcode.name != "READONLY_BUFFER":
            with pytest.raises(ptfmt.CorruptError, match="stack runs empty"):
                load_pickle(b"\x80\x02" + opcode.code.encode("latin-1") + b"NN.")


def test_bytes_after_the_pickle_are_never_read_as_a_second_one():
    assert load_pickle(b"\x80\x02K\x01.K\x02.") == 1  # as torch reads it


TARGETS = {
    "list": b"]",
    "dict": b"}",
    "set": b"\x8f",
    "ordered_dict": call("collections.OrderedDict"),
    "counter": call("collections.Counter"),
    "object": call(f"{CANARY}.Thing"),
    "none": b"N",
    "integer": b"K\1",
    "text": value("abc"),
    "bytearray": call("builtins.bytearray"),
    "tuple": b")",
    "frozenset": b"(\x91",
    "size": call("torch.Size", (1,)),
    "device": call("torch.device", "cpu"),
    "dtype": name("torch.float32"),
    "qscheme": name("torch.per_tensor_affine"),
    "layout": call("torch.serialization._get_layout", "torch.strided"),
    "known_function": name("torch._utils._rebuild_tensor_v2"),
    "known_class": name("collections.OrderedDict"),
    "foreign_class": name(f"{CANARY}.Thing"),
    "storage": storage(),
    "tensor": dense(),
    "numpy_scalar": pickle.dumps(np.float32(1), 2)[2:-1],
    "numpy_dtype": pickle.dumps(np.dtype("f4"), 2)[2:-1],
    "numpy_array": pickle.dumps(np.zeros(2), 2)[2:-1],
}
CHANGES = {
    "APPEND": (b"K\0a", {"list", "object"}),
    "APPENDS": (b"(K\0e", {"list", "object"}),
    "SETITEM": (b"K\0K\0s", {"dict", "ordered_dict", "counter", "object"}),
    "SETITEMS": (b"(K\0K\0u", {"dict", "ordered_dict", "counter", "object"}),
    "ADDITEMS": (b"(K\0\x90", {"set"}),
    "BUILD": (value({"name": "changed"}) + b"b", {"ordered_dict", "object"}),
}


@pytest.mark.parametrize("opcode", CHANGES)
def test_only_intended_targets_change(opcode):
    change, allowed = CHANGES[opcode]
    for kind, target in TARGETS.items():
        before = repr(ptfmt.load(checkpoint(target)))
        if kind in allowed:
            ptfmt.load(checkpoint(target + change))
        else:
            with pytest.raises(ptfmt.CorruptError, match=r"the pickle (adds|appends|sets)"):
                ptfmt.load(checkpoint(target + change))
        assert repr(ptfmt.load(checkpoint(target))) == before


def test_state_stays_data():
    state = value({"__class__": 1, "__dict__": 2, "_global": 3, "__array_interface__": 4}) + b"b"
    loaded = ptfmt.load(checkpoint(TARGETS["object"] + state))
    assert (type(loaded), loaded.name) == (ptfmt.Opaque, f"{CANARY}.Thing")
    assert loaded.state["__class__"] == 1
    assert not hasattr(loaded, "__array_interface__")


class Child:
    def __init__(self, siblings):
        self.siblings, self.age = siblings, 7

    def __reduce__(self):
        return Child, (self.siblings,), {"age": self.age}


def test_an_object_whose_arguments_lead_back_to_it_gets_its_state_twice():
    child = Child([])
    child.siblings.append(child)
    pickled = pickle._dumps(child, 2)  # dill builds on this pickler, and not on the one in C.
    assert [code.name for code, _, _ in pickletools.genops(pickled)].count("BUILD") == 2
    loaded = ptfmt.load(pickled)
    assert (loaded.state, loaded.args[0][0] is loaded) == ({"age": 7}, True)


@pytest.mark.parametrize("target", ["object", "ordered_dict"])
def test_a_second_state_loses_nothing_of_the_first(target):
    first = TARGETS[target] + value({"a": 1}) + b"b"
    assert ptfmt.load(checkpoint(first + value({"a": 2, "b": 3}) + b"b")).a == 2
    with pytest.raises(ptfmt.CorruptError, match="twice"):
        ptfmt.load(checkpoint(first + value({"b": 3}) + b"b"))


@pytest.mark.parametrize("attribute", ["items", "move_to_end", "__class__", "__reduce_ex__", 1])
def test_an_ordered_dict_keeps_its_methods(attribute):
    with pytest.raises(ptfmt.UnsupportedError, match="cannot have an attribute"):
        ptfmt.load(checkpoint(TARGETS["ordered_dict"] + value({attribute: 1}) + b"b"))


@pytest.mark.parametrize("escape", [b"2", put(0) + get(0), b"\x85", b""])
def test_a_half_made_object_cannot_be_had(escape):
    with pytest.raises(ptfmt.CorruptError, match="its state"):
        ptfmt.load(checkpoint(call("numpy.dtype", "f4", False, True) + escape))


@pytest.mark.parametrize(
    "body", [b"\x82\x01", b"\x83\x01\0", b"\x84\x01\0\0\0", b"\x97", b"\x80\6N"]
)
def test_what_only_the_writer_could_resolve_is_refused(body):
    with pytest.raises(ptfmt.UnsupportedError):
        ptfmt.load(checkpoint(body))


@given(st.lists(st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.integers(0, 999)))
def test_the_model_of_a_set_is_cpythons(members):
    """A set iterates in the order of its slots, which shows where each member went."""
    members += range(0, 64 * len(members), 8)
    model = hashing._SetModel(Budget())
    model.add(members)
    assert model.hashes_by_slot() == list(map(hash, set(members)))


def test_the_model_of_a_dict_grows_when_cpythons_does():
    model, real = hashing._DictModel(Budget()), {}
    sizes = []
    for key in range(3000):
        real[key] = None
        model.add([key])
        sizes.append((len(model._taken), real.__sizeof__()))
    assert all((a[0] < b[0]) == (a[1] < b[1]) for a, b in itertools.pairwise(sizes))
