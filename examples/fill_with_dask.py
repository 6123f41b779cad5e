"""A Dask cluster computes a tensor straight into a checkpoint, and reads it back.

The cluster here is local. One that spans machines works alike, if every worker sees the file at
the same path. Needs `pip install "dask[array,distributed]"`.
"""

import dask.array as da
from distributed import Client, LocalCluster

import ptfmt

PATH = "dask.pt"


def main():
    cluster = LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster):
        weight = da.random.default_rng(0).random((2000, 1000), "float32", chunks=500)
        ptfmt.create({"weight": ptfmt.empty(weight.shape, weight.dtype)}, PATH)
        with ptfmt.open(PATH, "r+") as ck:
            da.store(weight, ck["weight"], lock=False)
        ptfmt.finalize(PATH)

        with ptfmt.open(PATH, shared=True) as ck:  # Its tensors may be pickled for the workers.
            stored = da.from_array(ck["weight"], chunks=(250, 1000))
            print("read back equal:", (stored == weight).all().compute())


if __name__ == "__main__":
    main()
