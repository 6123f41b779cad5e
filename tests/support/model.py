"""One small model, the files that hold it, and a check that a file gives it back."""

import json
import zlib

import numpy as np

import ptfmt

from .archives import unzipped
from .arrays import BFLOAT16, random_array, same_bits
from .cases import VALID_CASES
from .safetensors_files import as_safetensors
from .saving import saved

ARRAYS = {
    "embed.weight": random_array((300, 40), "float32", 1),
    "layer.0.bias": random_array((7,), BFLOAT16, 2),
    "Layer.steps": random_array((), "int64", 3),
    "nothing": random_array((0, 3), "float16", 4),
    "codes": random_array((5, 6), "uint16", 5),
}
CLEAN = saved(ARRAYS, name="model")
LEGACY = VALID_CASES / "containers" / "legacy_state_dict.pt"


def check(f, expected=ARRAYS, **options):
    """Every way of reading `f` gives the arrays that are expected."""
    for mmap in (False, True):
        loaded = ptfmt.load(f, mmap=mmap, **options)
        assert list(loaded) == list(expected)
        for name, array in expected.items():
            assert same_bits(loaded[name], array), name
            assert loaded[name].flags.writeable and loaded[name].flags.aligned
        with ptfmt.open(f, mmap=mmap, **options) as ck:
            assert list(ck) == list(expected)
            for name, array in expected.items():
                assert same_bits(ck[name].numpy(), array), name
                for index in SLICES if array.ndim == 2 and array.size else ():
                    assert same_bits(ck[name][index], array[index]), (name, index)
            again = ptfmt.load(saved(ck.tree))
            assert all(same_bits(again[name], array) for name, array in expected.items())


SLICES = [np.s_[-1], np.s_[1:3], np.s_[:, 1], np.s_[::-2, 1::2], np.s_[0]]


def renamed(change, data=CLEAN):
    return {change(name): payload for name, payload in unzipped(data).items()}


def stored_entries(data=CLEAN):
    return [(name, 0, body, len(body), zlib.crc32(body)) for name, body in unzipped(data).items()]


def sharded(suffix=".safetensors", arrays=ARRAYS, count=3):
    """The files of a model whose tensors are dealt out in turn among its shards."""
    shards = [f"model-{n + 1:05}-of-{count:05}{suffix}" for n in range(count)]
    places = {name: shards[n % count] for n, name in enumerate(arrays)}
    write = as_safetensors if suffix == ".safetensors" else saved
    files = {s: write({k: a for k, a in arrays.items() if places[k] == s}) for s in shards}
    index = {"metadata": {"total_size": 1}, "weight_map": places}
    return {**files, f"model{suffix}.index.json": json.dumps(index, indent=2).encode()}
