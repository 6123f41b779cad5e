"""A job fills an embedding table, dies part way, and is started again.

The second run asks the file what is left. The job needs no bookkeeping of its own.
"""

import io
import multiprocessing
import os
from pathlib import Path

import numpy as np

import ptfmt

PATH = Path("embeddings.pt")
ROWS, WIDTH, BATCH = 8000, 64, 1000


def embed(start):
    """Stands in for slow work."""
    return np.random.default_rng(start).standard_normal((BATCH, WIDTH), np.float32)


def job(die_at=None):
    with ptfmt.open(PATH, "r+") as ck:
        table = ck["table"]
        for start in range(0, ROWS, BATCH):
            rows = slice(start, start + BATCH)
            if table.is_filled(rows):
                continue
            print("writing the rows from", start, flush=True)
            table[rows] = embed(start)
            if start == die_at:
                os._exit(1)  # written but not flushed, so this batch stays missing
            ck.flush()


def main():
    ptfmt.create({"table": ptfmt.empty((ROWS, WIDTH), "float32")}, PATH)
    first_run = multiprocessing.Process(target=job, args=(5000,))
    first_run.start()
    first_run.join()
    try:
        ptfmt.finalize(PATH)
    except ptfmt.NoDataError as error:
        print("the job died:", error)
    job()
    ptfmt.finalize(PATH)

    table, plain = np.vstack([embed(start) for start in range(0, ROWS, BATCH)]), io.BytesIO()
    ptfmt.save({"table": table}, plain, name=PATH.stem)
    print("sealed, and equal to a plain save:", PATH.read_bytes() == plain.getvalue())


if __name__ == "__main__":
    main()
