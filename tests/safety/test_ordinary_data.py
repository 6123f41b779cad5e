"""The limits sit above what people save: ordinary data is never refused."""

import io
import itertools
import random
from collections import Counter, OrderedDict

import numpy as np
import pytest

import ptfmt
from tests.support.marks import slow_unless
from tests.support.saving import saved


def sharing(count, part):
    return [{"id": number, "shared": part} for number in range(count)]


def vocabulary(size):
    return {f"token{number}": number for number in range(size)}


def statistics(count, zeros):
    return {f"k{number}": zeros(1) for number in range(count)}


# Each takes a function that makes a tensor of zeros.
ORDINARY = {
    "a shared vocabulary": lambda zeros: sharing(5000, vocabulary(30_000)),
    "shared twice over": lambda zeros: sharing(1000, sharing(1000, vocabulary(1000))),
    "shared tensors": lambda zeros: sharing(10_000, statistics(50, zeros)),
    "fewer shared tensors": lambda zeros: sharing(5000, statistics(50, zeros)),
    "a tensor in a shared vocabulary": lambda zeros: sharing(
        2000, {**vocabulary(10_000), "weights": zeros(1)}
    ),
    "one tensor many times": lambda zeros: [zeros(1)] * 400_000,
    "a prompt as a key": lambda zeros: {tuple(range(1024)): zeros(1)},
    "a long prompt as a key": lambda zeros: {tuple(range(200_000)): zeros(1)},
    "prefixes as keys": lambda zeros: {tuple(range(n)): n for n in range(750)},
    "a shared key": lambda zeros: [{key: 0} for key in [tuple(range(1024))] * 10_000],
    "float keys": lambda zeros: {n / 1024: 0 for n in range(75_000)},
    "a set of floats": lambda zeros: {n / 1024 for n in range(110_000)},
    "shifted integer keys": lambda zeros: {n << 32: 0 for n in range(95_000)},
    "pairs as keys": lambda zeros: dict.fromkeys(itertools.product(range(-1, 250), range(250))),
    "keys of -1 and -2": lambda zeros: dict.fromkeys(itertools.product((-1, -2), repeat=8)),
    "more keys of -1 and -2": lambda zeros: set(itertools.product((-1, -2), repeat=10)),
    "lists in lists": lambda zeros: [[[[]]] for _ in range(50_000)],
}
QUICK = ["a prompt as a key", "keys of -1 and -2", "shared twice over"]


def assert_accepted(file, limits=None):
    ptfmt.load(file, limits=limits)
    assert ptfmt.verify(file, limits=limits).ok
    with ptfmt.open(file, limits=limits) as checkpoint:
        assert saved(checkpoint.tree) == file


@pytest.mark.torch
@pytest.mark.parametrize("label", slow_unless(QUICK, ORDINARY))
def test_what_torch_saves_is_read_and_saved_back(label, torch):
    file = io.BytesIO()
    torch.save(ORDINARY[label](torch.zeros), file)
    assert_accepted(file.getvalue())


def test_a_shared_part_has_a_name_for_each_path_while_the_budget_allows():
    file = saved(sharing(300, statistics(50, np.zeros)))
    assert list(ptfmt.open(file)) == [f"{n}.shared.k{k}" for n in range(300) for k in range(50)]
    for limits in ptfmt.Limits(repeated_bytes=1 << 20), ptfmt.Limits(steps=200_000):
        with ptfmt.open(file, limits=limits) as checkpoint:
            assert list(checkpoint) == [f"0.shared.k{k}" for k in range(50)]
            assert checkpoint.tree[299]["shared"]["k7"] is checkpoint["0.shared.k7"]


@pytest.mark.slow
def test_no_number_of_paths_is_refused():
    limits = ptfmt.Limits(repeated_bytes=1 << 20, steps=150_000)
    part = statistics(50, np.zeros)
    counts = [len(ptfmt.open(saved([part] * n), limits=limits)) for n in range(20, 260, 7)]
    assert (counts[0], counts[-1]) == (20 * 50, 50)


class Generator:
    """Nested data of the kinds that `weights_only=True` takes, in which parts are often shared."""

    def __init__(self, seed, zeros):
        self._random = random.Random(seed)
        self._zeros = zeros

    def keys(self, count):
        pick = self._random.choice
        scale, width = pick([1, 1 << 10, 1 << 32, -1, 1 / 1024, 0.1]), pick([2, 3, 100])
        spell = pick(
            [
                lambda n: f"key{n}",
                lambda n: n * scale,
                lambda n: (n * scale, "a"),
                lambda n: tuple(range(n, n + width)),
                lambda n: tuple(n // 4**place % 4 - 2 for place in range(5)),
            ]
        )
        return list(map(spell, range(count)))

    def maker(self, room):
        """A function that makes values of one shape, each with about `room` parts or fewer."""
        pick = self._random.choice
        if room < 2:
            scalar = pick([None, True, 7, 1 << 40, 0.5, "text", b"bytes", 1j, ()])
            return pick([lambda: scalar, lambda: self._zeros(2), list, dict, set, OrderedDict])
        count = min(pick([1, 2, 3, 30, room]), room)
        is_shared = self._random.random() < 0.3
        inner = self.maker(room // 2 if is_shared else room // (count + 1))
        if is_shared:
            inner = itertools.repeat(inner()).__next__
        keys = self.keys(count)
        return pick(
            [
                lambda: [inner() for _ in keys],
                lambda: tuple(inner() for _ in keys),
                lambda: [{"id": key, "value": inner()} for key in keys],
                lambda: {key: inner() for key in keys},
                lambda: OrderedDict((key, inner()) for key in keys),
                lambda: [set(keys), Counter(keys), inner()],
            ]
        )


def in_proportion(file):
    """A file of 1 MiB has the fewest steps for each byte. These are as tight for a smaller one."""
    default, share = ptfmt.Limits(), max(len(file) / (1 << 20), 1 / 32)
    return ptfmt.Limits(
        steps=int(default.steps * share), repeated_bytes=int(default.repeated_bytes * share)
    )


@pytest.mark.parametrize("seed", slow_unless(range(12), range(200)))
def test_nested_data_is_never_refused(seed):
    file = saved(Generator(seed, np.zeros).maker(1000)())
    assert_accepted(file, in_proportion(file))


@pytest.mark.torch
@pytest.mark.parametrize("seed", slow_unless(range(4), range(20)))
def test_nor_is_it_when_torch_saves_and_loads_it(seed, torch):
    file = io.BytesIO()
    torch.save(Generator(seed, torch.zeros).maker(1000 if seed < 4 else 10_000)(), file)
    torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_accepted(file.getvalue())
