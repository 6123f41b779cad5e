"""What the stored files hold, in numpy alone.

The files of past releases were made from these recipes, so add new ones and change none.
"""

import contextlib
import math

import numpy as np

with contextlib.suppress(ImportError):
    import ml_dtypes  # noqa: F401  It gives numpy the last two names.

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("uint16", "float16", "float32", "float64", "complex64", "bfloat16", "float8_e4m3fn"),
]

PLAIN = {"epoch": 7, "lr": 0.125, "note": "naïve", "betas": (0.9, 0.999), "best": None}

# Each view of `base()` has a shape, strides and an offset in elements, and numpy's way to take it.
VIEWS = {
    "whole": ((4, 6), (6, 1), 0, lambda base: base),
    "transposed": ((6, 4), (1, 6), 0, lambda base: base.T),
    "rows": ((2, 6), (6, 1), 6, lambda base: base[1:3]),
    "columns": ((4, 3), (6, 2), 1, lambda base: base[:, 1::2]),
    "scalar": ((), (), 23, lambda base: base[3, 5, ...]),
}

# What is filled before the skeleton is stored, and what is left for the tests.
FILLED = [
    ("embed", np.s_[:4]),
    ("columns", np.s_[:, :3]),
    ("every_other", np.s_[::2]),
    ("whole", np.s_[...]),
]
UNFILLED = [
    ("embed", np.s_[4:]),
    ("columns", np.s_[:, 3:]),
    ("every_other", np.s_[1::2]),
    ("untouched", np.s_[...]),
]

SPEC = {
    "version": 1,
    "dims": {"vocab": 4, "width": 3},
    "tensors": {
        "embed": {"shape": ["vocab", "width"], "dtype": "BF16"},
        "head": {"tied_to": "embed"},
        "scale": {
            "shape": ["width"],
            "dtype": "torch.float32",
            "device": "cuda:0",
            "parameter": True,
            "requires_grad": True,
        },
        "step": {"shape": [], "dtype": "int64"},
    },
}
SPEC_FLAGS = ["--dim", "vocab=5"]

PATCHED = "layers.2.weight"  # Its first two rows are negated before the patch is stored.

LAYOUT_ALIGNMENT = 128

VALID_CASE = "valid/views/transposed"
INVALID_CASE = "invalid/views/size_overrun"
CASE_FLAGS = ["--case", VALID_CASE, "--case", INVALID_CASE]


def ramp(shape, dtype, start=1):
    """Numbers that count up, so that a misplaced or unfilled element shows."""
    numbers = np.arange(start, start + math.prod(shape))
    return numbers.reshape(shape).astype(dtype)


def every_dtype():
    arrays = {name: ramp((2, 3), name, start=0) for name in DTYPES}
    arrays["complex64"] *= 1 - 2j
    return arrays


def base():
    return ramp((4, 6), "float32")


def tied():
    return ramp((3, 2), "bfloat16", start=40)


def checkpoint():
    """The checkpoint's tensors, under their dotted names."""
    return {
        **{f"dtypes.{name}": array for name, array in every_dtype().items()},
        **{f"views.{name}": take(base()) for name, (*_, take) in VIEWS.items()},
        "tied.0": tied(),
        "tied.1": tied(),
    }


def layers():
    """The tensors of the Writer's file and of the shards."""
    dtypes = ["float32", "bfloat16", "int64", "float16"]
    return {f"layers.{i}.weight": ramp((4, 4), dtype, 16 * i) for i, dtype in enumerate(dtypes)}


def model():
    """The skeleton's tree once it is full. `create` writes the bias and reserves the rest."""
    embed = ramp((8, 4), "float32")
    return {
        "embed": embed,
        "columns": ramp((4, 8), "bfloat16", start=40),
        "every_other": ramp((6, 2), "int16", start=80),
        "whole": ramp((5,), "int64", start=100),
        "untouched": ramp((2, 3), "float16", start=110),
        "bias": ramp((4,), "float64", start=120),
        "head": embed,
        "step": 7,
    }


def specified():
    """Values for the tensors of `SPEC`, at the sizes that `SPEC_FLAGS` leads to."""
    embed = ramp((5, 3), "bfloat16")
    return {
        "embed": embed,
        "head": embed,
        "scale": ramp((3,), "float32", start=20),
        "step": ramp((), "int64", start=30),
    }
