"""Many threads and processes on one skeleton."""

import gc
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from operator import setitem

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import random_array
from tests.support.cases import ROOT
from tests.support.marks import posix, processes, threads
from tests.support.processes import forks, in_child, status_of
from tests.support.skeletons import (
    BLANK,
    B,
    W,
    assert_sealed,
    fill,
    logs_of,
    missing,
)

X = random_array((48, 40), "int32")
BLOCKS = [np.s_[r : r + 6, c : c + 5] for r in range(0, 48, 6) for c in range(0, 40, 5)]
random.Random(0).shuffle(BLOCKS)
KEPT = []


@pytest.fixture
def matrix(tmp_path):
    ptfmt.create({"x": ptfmt.empty(X.shape, X.dtype), "b": B}, tmp_path / "model.pt")
    return tmp_path / "model.pt"


@threads
def test_threads_share_one_handle(matrix):
    def write(number):
        index = BLOCKS[number]
        ck["x"][index] = X[index]
        assert np.array_equal(ck["x"][index], X[index])
        if number % 5 == 0:
            ck.flush()
            with ptfmt.open(matrix) as other:
                assert other["x"].is_filled(index)

    with ptfmt.open(matrix, "r+") as ck, ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(len(BLOCKS))))
    ptfmt.finalize(matrix)
    assert_sealed(matrix, {"x": X, "b": B})


@processes
def test_processes_take_pickled_tensors_and_share_a_few_logs(matrix):
    context = multiprocessing.get_context("spawn")
    with ptfmt.open(matrix, "r+") as ck, ProcessPoolExecutor(2, context) as pool:
        for done in [pool.submit(setitem, ck["x"], index, X[index]) for index in BLOCKS]:
            done.result()
        assert ck.missing() == []
        assert np.array_equal(pool.submit(np.asarray, ck["x"]).result(), X)
    assert 1 <= len(logs_of(matrix)) <= 4  # A worker may lose a race for each one.
    ptfmt.finalize(matrix)
    assert_sealed(matrix, {"x": X, "b": B})


def test_a_pickled_tensor_stays_readable_while_others_are_filled(matrix):
    with ptfmt.open(matrix, shared=True) as ck:
        b, x = pickle.dumps(ck["b"]), pickle.dumps(ck["x"])
    fill(matrix, "x", data={"x": X})
    assert np.array_equal(pickle.loads(b), B) and np.array_equal(pickle.loads(x), X)
    with pytest.raises(ptfmt.UnsupportedError, match="open for reading"):
        pickle.loads(x)[0] = 0


@forks
def test_a_forked_child_flushes_its_own_work_only(path):
    with ptfmt.open(path, "r+") as ck:
        ck["b"] = B
        assert status_of(in_child(lambda: setitem(ck, "w", W))) == 0
        assert missing(path) == ["b"]
    ptfmt.finalize(path)
    assert_sealed(path)


@forks
def test_threads_of_a_forked_child_may_all_start_at_once(path):
    def child():
        real, delays = os.urandom, iter([0.02, 0.06])
        os.urandom = lambda size: time.sleep(next(delays, 0)) or real(size)  # naming the log
        pwrite = os.pwrite
        os.pwrite = lambda *args: time.sleep(0.1 * (len(args[1]) == W.nbytes)) or pwrite(*args)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(setitem, [ck, ck], "wb", [W, B]))

    with ptfmt.open(path, "r+") as ck:
        assert status_of(in_child(child)) == 0
    assert missing(path) == []


@forks
@pytest.mark.parametrize("stale", [False, True])
def test_every_rank_may_start_the_journal_and_finalize(path, stale):
    context = multiprocessing.get_context("fork")

    def rank(number):
        barrier.wait(20)
        fill(path, "w", np.s_[:, 2 * number : 2 * number + 2])
        fill(path, "b")
        barrier.wait(20)
        ptfmt.finalize(path)
        assert ptfmt.verify(path).ok

    for _ in range(5):
        barrier = context.Barrier(4)
        ptfmt.save(BLANK, path, skip_data=True)
        if stale:
            fill(path, "w")
            ptfmt.save(BLANK, path, skip_data=True)
        children = [in_child(lambda number=number: rank(number)) for number in range(4)]
        assert [*map(status_of, children)] == [0] * 4
        assert_sealed(path)


@posix
def test_close_waits_for_an_assignment_under_way(path, monkeypatch):
    entered, real = threading.Event(), os.pwrite

    def slow(descriptor, data, offset):
        if len(data) == W.nbytes:
            entered.set()
            threading.Event().wait(0.1)
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", slow)
    with ThreadPoolExecutor(1) as pool:
        with ptfmt.open(path, "r+") as ck:
            done = pool.submit(setitem, ck, "w", W)
            assert entered.wait(20)
        done.result()
    assert missing(path) == ["b"]


def test_a_handle_that_is_dropped_is_flushed(path):
    ptfmt.open(path, "r+")["w"][...] = W
    gc.collect()
    assert missing(path) == ["b"]


@processes
def test_a_handle_left_open_is_flushed_when_python_exits(path):
    # The function ties the handle into a cycle, whose parts are destroyed in no set order.
    script = f"import ptfmt\nck = ptfmt.open({str(path)!r}, 'r+')\ndef f(): ...\nck['w'] = 1"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=60)
    assert missing(path) == ["b"]


def test_a_handle_dropped_in_a_cycle_is_flushed(path):
    cycle = [ptfmt.open(path, "r+")]
    cycle[0]["w"] = W
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert missing(path) == ["b"]


def keep_open(path):
    KEPT.append(ptfmt.open(path, "r+"))


def fill_through_kept(row):
    KEPT[0]["w"][row] = W[row]


@pytest.mark.slow
@processes
def test_a_handle_that_a_pools_initializer_opened_is_flushed_when_its_worker_ends(path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_open, [path]) as pool:
        list(pool.map(fill_through_kept, range(len(W))))
    assert missing(path) == ["b"]


def test_a_whole_checkpoint_says_how_to_send_it(path):
    with ptfmt.open(path, "r+") as ck:
        with pytest.raises(ptfmt.UnsupportedError, match=r"model\.pt.*dict\(checkpoint\)"):
            pickle.dumps(ck)
        pickle.loads(pickle.dumps(dict(ck)))["w"][...] = W
        assert ck.missing() == ["b"]


@pytest.mark.needs("dask", "distributed")
def test_a_dask_cluster_stores_and_reads(matrix):
    import dask.array as da
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster):
        for data in (~X, X):  # the second round overwrites, and must not be served from a cache
            with ptfmt.open(matrix, "r+") as ck:
                da.store(da.from_array(data, chunks=(13, 9)), ck["x"], lock=False)
                assert np.array_equal(da.from_array(ck["x"], chunks=20).compute(), data)
        assert len(logs_of(matrix)) <= 4  # one for each thread
        ptfmt.finalize(matrix)
        with ptfmt.open(matrix, shared=True) as ck:
            assert np.array_equal(da.from_array(ck["x"], chunks=(7, 40)).compute(), X)
    assert_sealed(matrix, {"x": X, "b": B})


@pytest.mark.parametrize(
    ("script", "last_line"),
    [
        ("fill_tensor_parallel.py", "sealed, and equal to a plain save: True"),
        ("fill_resumed.py", "sealed, and equal to a plain save: True"),
        pytest.param(
            "fill_with_dask.py",
            "read back equal: True",
            marks=pytest.mark.needs("dask", "distributed"),
        ),
    ],
)
@processes
def test_examples(script, last_line, tmp_path):
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command, env = [sys.executable, ROOT / "examples" / script], {**os.environ, "PYTHONPATH": paths}
    output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=300)
    assert output.splitlines()[-1] == last_line


@posix
def test_a_fill_that_is_overwritten_during_its_check_is_not_taken_for_damage(matrix, monkeypatch):
    fill(matrix, "x", data={"x": ~X})
    real, rows = os.pread, [2]

    def read_after_another_writer(descriptor, size, offset):
        if size == X.nbytes and rows:
            fill(matrix, "x", rows.pop(), {"x": X})
        return real(descriptor, size, offset)

    with ptfmt.open(matrix, "r+") as ck:
        monkeypatch.setattr(os, "pread", read_after_another_writer)
        assert np.array_equal(ck["x"][0], ~X[0]) and not rows
    assert missing(matrix) == []


@threads
@pytest.mark.parametrize("same", [False, True], ids=["other parts", "replicas"])
def test_workers_may_overwrite_parts_of_one_fill_at_once(matrix, same):
    fill(matrix, "x", data={"x": ~X})
    columns = [np.s_[:, :9] if same else np.s_[:, 9 * n : 9 * n + 9] for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: fill(matrix, "x", index, {"x": X}), columns))
    ptfmt.finalize(matrix)
    stop = columns[-1][1].stop
    assert_sealed(matrix, {"x": np.hstack([X[:, :stop], ~X[:, stop:]]), "b": B})


def test_a_replica_whose_bell_is_late_spoils_no_cut(matrix, monkeypatch):
    fill(matrix, "x", data={"x": ~X})
    with ptfmt.open(matrix, "r+") as ck:
        assert np.array_equal(ck["x"], ~X)  # so that it does not check the fill again
        with monkeypatch.context() as patch:
            patch.setattr("ptfmt._io.journal_folder.JournalFolder.ring", lambda *_: True)
            fill(matrix, "x", np.s_[:, :9], {"x": X})
        ck["x"][:, :9] = X[:, :9]
    ptfmt.finalize(matrix)
    assert_sealed(matrix, {"x": np.hstack([X[:, :9], ~X[:, 9:]]), "b": B})


def test_writers_that_overlap_unawares_with_the_same_values(matrix):
    with ptfmt.open(matrix, "r+") as first, ptfmt.open(matrix, "r+") as second:
        first["x"][:30], second["x"][20:] = X[:30], X[20:]
    ptfmt.finalize(matrix)
    assert_sealed(matrix, {"x": X, "b": B})


def fill_and_flush_each(path, rows):
    with ptfmt.open(path, "r+") as ck:
        for row in rows:
            ck["x"][row] = row
            ck.flush()


@processes
def test_workers_that_flush_at_once_lose_no_entry(tmp_path):
    path, count = tmp_path / "model.pt", 600
    ptfmt.create({"x": ptfmt.empty((count,), "int32")}, path)
    shares = [range(first, count, 3) for first in range(3)]
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_and_flush_each, [path] * 3, shares))
    ptfmt.finalize(path)
    assert ptfmt.load(path)["x"].tolist() == list(range(count))
