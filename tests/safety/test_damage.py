"""A small file of each format, cut at every byte and with a bit flipped in every byte."""

import itertools
import warnings

import numpy as np
import pytest

import ptfmt
from tests.support.cases import CASES
from tests.support.marks import slow_unless
from tests.support.samples import DISTRIBUTED, SAMPLES, STATE

UNCHECKED = {"legacy", "tar", "pickle", "safetensors"}
"""Formats with no checksums: damage to these may give other values, but only that."""

# The distributed checkpoint is swept as a folder, and an outer tar adds only padding to a zip.
SWEPT = slow_unless(
    ["zip"],
    [label for label in SAMPLES if label not in ("distributed", "outer_tar")],
)


def picture(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, ptfmt.Opaque):
        return value.name, picture(value.state)
    if isinstance(value, dict):
        return [(key, picture(member)) for key, member in value.items()]
    return list(map(picture, value)) if isinstance(value, (list, tuple)) else value


def outcome(f):
    """What loads, or None for a refusal. Any other exception, or a warning, fails the test."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            return [ptfmt.load(f)]
        except ptfmt.Error as error:
            assert str(error).isprintable()
            return None


def cuts(file):
    return ((at, file[:at]) for at in reversed(range(len(file))))


def flips(file):
    for at, byte in enumerate(file):
        yield at, file[:at] + bytes([byte ^ 1 << at % 8]) + file[at + 1 :]


@pytest.mark.parametrize("label", [label for label in SAMPLES if label != "tar"])
def test_the_samples_hold_what_torch_was_given(label):
    loaded = ptfmt.load(SAMPLES[label])
    assert [picture(loaded[name]) for name in STATE] == list(map(picture, STATE.values()))


@pytest.mark.parametrize("label", SWEPT)
def test_a_cut_at_every_byte(label):
    right = picture(outcome(SAMPLES[label]))
    for at, damaged in cuts(SAMPLES[label]):
        found = outcome(damaged)
        assert found is None or picture(found) == right, at


@pytest.mark.parametrize("label", SWEPT)
def test_a_flip_in_every_byte(label):
    right, refused = picture(outcome(SAMPLES[label])), 0
    for at, damaged in flips(SAMPLES[label]):
        found = outcome(damaged)
        refused += found is None
        assert found is None or label in UNCHECKED or picture(found) == right, at
    assert refused > 100


def test_damage_cannot_hide_the_record_that_gives_the_byte_order():
    file = (CASES / "valid" / "containers" / "big_endian_float32.pt").read_bytes()
    start = file.rindex(b"byteorder")
    for at, bit in itertools.product(range(start, start + 9), range(8)):
        found = outcome(file[:at] + bytes([file[at] ^ 1 << bit]) + file[at + 1 :])
        assert found is None or picture(found) == picture(outcome(file))


@pytest.mark.slow
@pytest.mark.parametrize("damage", [cuts, flips])
@pytest.mark.parametrize("member", DISTRIBUTED)
def test_each_file_of_a_folder(member, damage, tmp_path):
    """The metadata has no checksum, but each chunk is a zip archive."""
    for name, data in DISTRIBUTED.items():
        (tmp_path / name).write_bytes(data)
    right = picture(outcome(tmp_path))
    for at, damaged in damage(DISTRIBUTED[member]):
        with open(tmp_path / member, "r+b") as file:  # emptying it first is slow on ext4
            file.truncate(file.write(damaged))
        found = outcome(tmp_path)
        assert (
            found is None or (member, damage) == (".metadata", flips) or picture(found) == right
        ), at
