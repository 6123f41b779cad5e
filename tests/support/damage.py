"""Flipping bits and cutting files short."""

from pathlib import Path

import pytest

import ptfmt


def flipped(data, inside):
    """`data` with one bit changed in the middle of where `inside` lies in it."""
    at = data.index(inside) + len(inside) // 2
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def flip(path, array, at=0):
    """Damage one bit of the place in a file where an array's bytes lie."""
    data = bytearray(Path(path).read_bytes())
    data[data.index(array.tobytes()) + at] ^= 1
    Path(path).write_bytes(data)


def assert_no_cut_or_flip_escapes(data):
    """Damage gives a ptfmt error or some result, and a file cut short always gives an error."""
    step = len(data) // 400 + 1
    for at in range(0, len(data), step):
        with pytest.raises(ptfmt.Error):
            ptfmt.load(data[:at])
        for mask in (0x01, 0x80):
            try:
                ptfmt.load(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :])
            except ptfmt.Error:
                continue
