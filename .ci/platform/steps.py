"""A user's steps. The files that they leave in the folder given must be the same everywhere."""

import contextlib
import io
import os
import shutil
import sys
import warnings
from collections import OrderedDict

import numpy as np

import ptfmt
from ptfmt import lazy
from ptfmt._cli import main


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(line.split()) == 0, line
    return out.getvalue()


def ramp(*shape, dtype="float32"):
    return (np.arange(np.prod(shape), dtype=np.int64) % 1009 - 500).astype(dtype).reshape(shape)


def training_state():
    embed = ramp(3000, 1000) / np.float32(7)  # enough to be shared among threads
    weights = OrderedDict({f"layers.{n}.weight": ramp(4, n + 1) for n in range(300)})
    weights.update({"embed": embed, "head": embed, "transposed": ramp(30, 20).T})
    kinds = ["bool", "int8", "uint16", "int32", "int64", "float16", "float64", "complex64"]
    indices = np.int64([0, 1, 3]), np.int64([1, 0, 2])
    return {
        "weights": weights,
        "kinds": {kind: ramp(2, 3, dtype=kind) for kind in kinds},
        "sparse": ptfmt.SparseTensor(indices, np.float32([1, 2, 3]), (2, 3), "csr"),
        "jagged": ptfmt.JaggedTensor.from_arrays([ramp(2, 3), ramp(1, 3)]),
        "plain": {"step": 1 << 40, "lr": 0.1, "note": "naïve\r\n", "ranks": (0, 1), "best": None},
    }


def save_and_load(state):
    ptfmt.save(state, "model.pt")
    for mmap in False, True:
        loaded = ptfmt.load("model.pt", mmap=mmap)
        assert loaded["plain"] == state["plain"]
        assert loaded["sparse"].to_dense().tolist() == [[0, 1, 0], [2, 0, 3]]
        for name, array in state["weights"].items():
            assert np.array_equal(loaded["weights"][name], array), name
    assert ptfmt.verify("model.pt").ok and ptfmt.check("model.pt").ok


def edit_in_place(state):
    shutil.copyfile("model.pt", "edited.pt")
    with ptfmt.open("edited.pt", mmap=True) as checkpoint:
        embed = checkpoint["weights.embed"]
        assert np.array_equal(embed[10:20, ::3], state["weights"]["embed"][10:20, ::3])
        checkpoint.tree["rounded"] = [lazy.astype(embed, name) for name in ("bfloat16", "float16")]
        checkpoint.tree["turned"] = lazy.transpose(embed)
        ptfmt.save(checkpoint.tree, "edited.pt")
    ptfmt.convert("edited.pt", "edited.pt", exclude="weights.layers.*", overwrite=True)
    command("repack edited.pt edited.pt --force")
    assert np.array_equal(ptfmt.open("edited.pt")["turned"][5], state["weights"]["embed"][:, 5])


def convert():
    options = {"key": "weights", "dtype": "float16", "max_shard_size": "4MB"}
    for _ in "new", "replacing":
        index = ptfmt.convert("model.pt", "shards/model.safetensors", **options).files[-1]
    ptfmt.convert(index, "model.npz")
    command("convert model.npz again.pt")
    command("diff model.npz again.pt")
    assert "embed" in command("ls again.pt")
    command("verify again.pt")


def stream_and_fill(weights):
    with ptfmt.Writer("streamed.pt") as writer:
        for name, array in weights.items():
            writer[name] = array
    ptfmt.create({"embed": ptfmt.empty((3000, 1000), "float32")}, "filled.pt")
    for half in np.s_[:, :500], np.s_[:, 500:]:
        with ptfmt.open("filled.pt", "r+") as skeleton:
            skeleton["embed"][half] = weights["embed"][half]
    ptfmt.finalize("filled.pt")
    assert np.array_equal(ptfmt.load("filled.pt")["embed"], weights["embed"])


warnings.simplefilter("ignore", UserWarning)  # They tell what a flat format leaves out.
os.mkdir(sys.argv[1])
os.chdir(sys.argv[1])
state = training_state()
save_and_load(state)
edit_in_place(state)
convert()
stream_and_fill(state["weights"])
