"""Four processes write one checkpoint, each only the shards that it holds.

As in tensor-parallel training, one weight is split by rows and the other by columns. No process
ever has a whole weight, and they do not talk to each other.
"""

import io
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import ptfmt

PATH = Path("parallel.pt")
RANKS, WIDTH, HIDDEN = 4, 256, 1024


def shards_of(rank):
    """Stands in for what one rank has trained."""
    random = np.random.default_rng(rank)
    up = random.standard_normal((HIDDEN // RANKS, WIDTH), np.float32)
    down = random.standard_normal((WIDTH, HIDDEN // RANKS), np.float32)
    return up, down


def write_shards(rank):
    up, down = shards_of(rank)
    mine = slice(rank * HIDDEN // RANKS, (rank + 1) * HIDDEN // RANKS)
    with ptfmt.open(PATH, "r+") as ck:
        ck["up.weight"][mine] = up
        ck["down.weight"][:, mine] = down


def main():
    model = {
        "up.weight": ptfmt.empty((HIDDEN, WIDTH), "float32"),
        "down.weight": ptfmt.empty((WIDTH, HIDDEN), "float32"),
        "step": 1000,
    }
    print(ptfmt.create(model, PATH))
    with ProcessPoolExecutor(RANKS) as pool:
        list(pool.map(write_shards, range(RANKS)))
    ptfmt.finalize(PATH)

    # The model is small enough to gather, and so to compare.
    ups, downs = zip(*map(shards_of, range(RANKS)), strict=True)
    gathered, plain = {"up.weight": np.vstack(ups), "down.weight": np.hstack(downs)}, io.BytesIO()
    ptfmt.save(model | gathered, plain, name=PATH.stem)
    print("sealed, and equal to a plain save:", PATH.read_bytes() == plain.getvalue())


if __name__ == "__main__":
    main()
