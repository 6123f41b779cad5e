"""Builders trust no argument, and no tensor reaches outside its storage or grows unasked."""

import io
import itertools
import struct
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from fuzz.oracle import LIMITS, may_refuse
from ptfmt._pickling.read.context import Context
from tests.support.cases import CASES
from tests.support.opcodes import SIX_FLOATS, call, checkpoint, dense, storage, tuple_of, value

from .costly import HUGE, ZERO, expanded, size, sparse

WRONG = [None, True, -1, 1 << 70, float("nan"), "text", ((),), [1 << 63], {1: 2}]


def places_in(args, above=()):
    """The index paths of the arguments, and of what argument tuples hold."""
    for index, arg in enumerate(args):
        if type(arg) is not int or not above or index == 0:
            yield (*above, index)
        if type(arg) is tuple and len(above) < 2:
            yield from places_in(arg, (*above, index))


def swapped(args, place, new):
    index, *rest = place
    return (*args[:index], swapped(args[index], rest, new) if rest else new, *args[index + 1 :])


def load_with(file, change):
    """Load with `change(number, name, args)` applied to the arguments of each call."""
    numbers, real = itertools.count(), Context.call

    def call(context, callee, args, *making):
        return real(context, callee, change(next(numbers), callee._global, args), *making)

    with mock.patch.object(Context, "call", call), may_refuse():
        ptfmt.load(file, limits=LIMITS)


@pytest.mark.slow
def test_each_argument_of_each_builder_is_swapped_for_wrong_ones():
    first_uses = {}
    for path in sorted((CASES / "valid").rglob("*.pt"), key=lambda p: (p.stat().st_size, p)):
        file = path.read_bytes()

        def note(number, function, args, file=file):
            for place in places_in(args):
                first_uses.setdefault((function, place), (file, number))
            return args

        load_with(file, note)
    assert len({function for function, _ in first_uses}) > 30
    for (_, place), (file, chosen) in first_uses.items():
        for wrong in WRONG:
            load_with(
                file,
                lambda n, _, args, c=chosen, p=place, w=wrong: (
                    swapped(args, p, w) if n == c else args
                ),
            )


@pytest.mark.parametrize(
    "body",
    [
        call("_codecs.encode", "x", "utf-16"),
        call("_codecs.encode", "\u0100", "latin1"),
        call("builtins.bytearray", 5),
        call("builtins.bytearray", "x", "rot13"),
        call("builtins.complex", "1+2j"),
        call("torch.Size", (True,)),
        dense((True,), (1,)),
        dense((6,), (1,), True),
        dense((6.0,), (1,)),
        dense()[:-2] + b"NNtR",
    ],
)
def test_near_misses_are_refused(body):
    with pytest.raises(ptfmt.CorruptError):
        ptfmt.load(checkpoint(body))


@pytest.mark.parametrize(
    ("body", "data", "message"),
    [
        (dense(), SIX_FLOATS[:-1], "should have 24 bytes.* has 23"),
        (dense(), SIX_FLOATS + b"\0", "should have 24 bytes.* has 25"),
        (dense(on=storage(key="1")), SIX_FLOATS, "no record 'archive/data/1'"),
        (tuple_of(storage(), storage(7)), SIX_FLOATS, "given both as"),
        (tuple_of(storage(), storage(kind="Int")), SIX_FLOATS, "given both as"),
        (storage(6 + (1 << 62)), SIX_FLOATS, "elements"),  # 24 bytes, in 64-bit arithmetic
    ],
)
def test_a_storage_matches_its_record(body, data, message):
    with pytest.raises(ptfmt.CorruptError, match=message):
        ptfmt.open(checkpoint(body, data))


@pytest.mark.parametrize(
    "geometry",
    [
        ((5,), (1 << 62,), 0),  # wraps around to 0
        ((2,), (1 << 60,), 0),
        ((2,), (-1,), 3),
        ((-1,), (1,), 0),
        ((1,), (1,), -1),
        ((1,), (1,), 6),
        ((), (), 6),
        ((1 << 32, 1 << 32), (0, 0), 0),
        ((0, 1 << 62), (1, 1), 0),
        ((2, 3), (1,), 0),
    ],
)
def test_views_that_numpy_would_take_or_choke_on(geometry):
    with pytest.raises(ptfmt.CorruptError):
        ptfmt.open(checkpoint(dense(*geometry)))


def test_an_empty_storage_has_room_only_for_empty_views():
    assert ptfmt.load(checkpoint(dense((0, 3), (7, 9), 5, storage(0)), b"")).shape == (0, 3)
    with pytest.raises(ptfmt.CorruptError):
        ptfmt.load(checkpoint(dense((3,), (0,), 0, storage(0)), b""))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), max_size=3), st.integers(0, 6))
def test_random_views_against_brute_force(axes, offset):
    shape, stride = (tuple(axis[n] for axis in axes) for n in (0, 1))
    places = [offset + int(np.dot(index, stride)) for index in np.ndindex(shape)]
    file = checkpoint(dense(shape, stride, offset))
    if max(places, default=0) > 5:
        with pytest.raises(ptfmt.CorruptError, match="its storage has 24"):
            ptfmt.load(file)
    else:
        assert ptfmt.load(file).ravel().tolist() == places
        assert ptfmt.open(file)[""].numpy().ravel().tolist() == places


def test_eight_bytes_viewed_as_terabytes_stay_eight_bytes():
    file = checkpoint(expanded(HUGE), struct.pack("<q", 7))
    array = ptfmt.load(file)
    assert (array.shape, array.strides, array[-1]) == ((HUGE,), (0,), 7)
    with ptfmt.open(file) as opened:
        assert opened[""].numpy().strides == (0,)
        copy = io.BytesIO()
        ptfmt.save(opened.tree, copy)
        assert copy.tell() < 2000
        with pytest.raises(ptfmt.LimitError, match="expansion_bytes"):
            np.asarray(opened[""], np.float32)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_converting_draws_on_the_budget(suffix, tmp_path):
    """Each view is within the limit, but not all of them together."""
    body = b"(" + b"".join(expanded(1000 + n) for n in range(20)) + b"l"
    source, limits = checkpoint(body, ZERO), ptfmt.Limits(expansion_bytes=50_000)
    with pytest.raises(ptfmt.LimitError, match="expansion_bytes"):
        ptfmt.convert(source, tmp_path / f"out.{suffix}", limits=limits)
    assert not list(tmp_path.iterdir())


def test_densifying_draws_on_the_budget():
    file = checkpoint(sparse("sparse_coo", expanded(1, 1), expanded(1), size(HUGE)), ZERO)
    with pytest.raises(ptfmt.LimitError, match="expansion_bytes"):
        ptfmt.load(file).to_dense()


def longs(key, *shape):
    count = int(np.prod(shape))
    return dense(shape, (count, 1)[-len(shape) :], 0, storage(count, str(key), "Long"))


def packed(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def coo(index):
    body = sparse("sparse_coo", longs(0, 1, 1), longs(1, 1), size(3))
    return checkpoint(body, packed(index), packed(9))


def csr(index):
    body = sparse("sparse_csr", longs(0, 2), longs(1, 1), longs(2, 1), size(1, 3))
    return checkpoint(body, packed(0, 1), packed(index), packed(9))


@pytest.mark.parametrize("make", [coo, csr])
def test_sparse_indices_are_checked_before_use(make):
    assert ptfmt.load(make(2)).to_dense().ravel().tolist() == [0, 0, 9]
    for index in (3, -1, 1 << 62, -(1 << 63)):
        with pytest.raises(ptfmt.CorruptError):
            ptfmt.load(make(index))
        with pytest.raises(ptfmt.CorruptError):
            ptfmt.open(make(index))[""].to_dense()
        assert [problem.tensor for problem in ptfmt.verify(make(index)).problems] == [""]


def test_offsets_and_axes_are_checked_before_use():
    paths = [
        p for topic in ("nested", "quantized") for p in (CASES / "invalid" / topic).glob("*.pt")
    ]
    assert len(paths) > 10
    for path in paths:
        with pytest.raises(ptfmt.Error), ptfmt.open(path) as opened:
            for tensor in opened.values():
                tensor.dequantize() if "quantized" in path.parts else tensor.unbind()


LONGEST = (1 << 8191) - 1


@pytest.mark.parametrize(
    "body",
    [
        dense((LONGEST,), (1,)),
        storage(LONGEST),
        call("torch.device", "cuda", LONGEST),
        call("builtins.complex", LONGEST),
        value(LONGEST) + b")R",
    ],
    ids=range(5),
)
def test_a_long_integer_is_not_printed_in_a_message(body):
    with pytest.raises(ptfmt.CorruptError) as caught:
        ptfmt.load(checkpoint(body))
    assert len(str(caught.value)) < 300


def test_integers_too_long_for_python_to_print_are_refused_before_they_are_made():
    for body in (value(1 << 32_000), b"L" + b"9" * 9000 + b"L\n", b"I" + b"9" * 9000 + b"\n"):
        with pytest.raises(ptfmt.LimitError, match="integer_bytes"):
            ptfmt.load(checkpoint(body))
