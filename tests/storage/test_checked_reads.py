"""No value is returned from a storage before its CRC has matched, and it is checked only once."""

import copy
import io
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.storage.test_contract import CHECKED, ROW, KiB, MiB, damaged, pt, stored, values_of
from tests.support.archives import put, zipped
from tests.support.arrays import same
from tests.support.damage import flipped
from tests.support.faults import intercepted
from tests.support.marks import posix, threads
from tests.support.processes import forks, in_child, status_of
from tests.support.safetensors_files import as_safetensors
from tests.support.saving import saved

STORES = CHECKED | {
    "safetensors in a zip": lambda v: zipped({"m.safetensors": as_safetensors({"w": v})})
}
SIZES = [128 * KiB, 128 * KiB + ROW, pytest.param(8 * MiB + ROW, marks=pytest.mark.slow)]

# None of these touches the last row, where the damage is. They do meet its chunk.
PARTS = {
    "a row": lambda t: t[-2],
    "rows": lambda t: t[2:-1],
    "a column": lambda t: t[:-1, -1],
    "one element": lambda t: t[-3, -1],
    "listed rows": lambda t: t[[-2, -9]],
    "a mask": lambda t: t[np.arange(len(t)) == len(t) - 2],
    "iteration": lambda t: next(row for number, row in enumerate(t) if number == len(t) // 2),
    "a lazy slice": lambda t: np.asarray(
        t[-5:-1] if type(t) is np.ndarray else lazy.index(t, np.s_[-5:-1])
    ),
}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("store", STORES)
def test_no_part_of_a_damaged_storage_is_returned(store, nbytes, mmap, tmp_path):
    values = values_of(nbytes)
    source = stored(damaged(STORES[store](values), values), tmp_path)
    with ptfmt.open(source, mmap=mmap) as ck, ptfmt.open(source, mmap=mmap, verify=False) as raw:
        for name, read in PARTS.items():
            with pytest.raises(ptfmt.CorruptError, match="CRC"):
                read(ck["w"])
                pytest.fail(f"{name} let the damage through")
            assert same(read(raw["w"]), read(values)), name
    with pytest.raises(ptfmt.CorruptError, match="CRC"):
        ptfmt.load(source, mmap=mmap)


@pytest.mark.torch
@pytest.mark.parametrize("nbytes", SIZES)
def test_nor_is_it_mapped_for_torch(torch, nbytes, tmp_path):
    values = values_of(nbytes)
    path = put(tmp_path, damaged(pt(values), values))
    with ptfmt.open(path, mmap=True) as ck, pytest.raises(ptfmt.CorruptError, match=r"'w'.*CRC"):
        ptfmt.to_torch(ck.tree)


def test_only_the_chunks_that_a_slice_meets_are_checked(tmp_path):
    values = values_of(1 * MiB)
    source = stored(damaged(CHECKED["distributed rows"](values), values), tmp_path)
    with ptfmt.open(source) as ck:
        assert same(ck["w"][:5], values[:5])


def reads_by(work):
    """The size of each."""
    counts = []

    def count(name, real, *args):
        result = real(*args)
        counts.append(result if name == "preadv" else len(result))
        return result

    with intercepted(count, ["preadv", "pread"]):
        work()
    return counts


def bytes_read_by(work):
    return sum(reads_by(work))


def bytes_for_a_row(tensor):
    return bytes_read_by(lambda: tensor[7])


@pytest.fixture
def path(tmp_path):
    return put(tmp_path, pt(values_of(2 * MiB)))


@posix
def test_a_whole_read_is_checked_each_time_and_spares_later_slices(path):
    with ptfmt.open(path) as ck:
        ck["w"].numpy()
        assert bytes_for_a_row(ck["w"]) == ROW
    data = bytearray(path.read_bytes())
    with ptfmt.open(data) as ck:
        ck["w"].numpy()
        data[ck["w"].file_offset] ^= 1
        with pytest.raises(ptfmt.CorruptError, match="CRC"):
            ck["w"].numpy()
        with pytest.raises(ptfmt.CorruptError, match="CRC"):
            ck["w"][7]


def many_small():
    return {f"t{n}": np.full(100, n + 0.5) for n in range(1000)}


@posix
def test_small_storages_in_an_outer_archive_are_checked_as_they_are_read(tmp_path):
    path = put(tmp_path, zipped({"m.pt": saved(many_small())}), "runs.zip")
    assert len(reads_by(lambda: ptfmt.load(path))) < 50


@posix
def test_one_damaged_storage_does_not_have_its_neighbours_read_one_by_one(tmp_path):
    arrays = many_small()
    path = put(tmp_path, flipped(saved(arrays), arrays["t700"].tobytes()))
    assert [problem.tensor for problem in ptfmt.verify(path).problems] == ["t700"]
    assert len(reads_by(lambda: ptfmt.verify(path))) < 100


@posix
def test_a_worker_checks_a_storage_once_however_many_tasks_it_gets(path):
    spawn = multiprocessing.get_context("spawn")
    with ptfmt.open(path) as ck, ProcessPoolExecutor(1, spawn) as pool:
        counts = [pool.submit(bytes_for_a_row, ck["w"]).result() for _ in range(3)]
    assert counts == [2 * MiB, ROW, ROW]


@posix
def test_copies_inherit_what_was_checked(path):
    with ptfmt.open(path, shared=True) as ck:
        ck["w"][0]
        copies = pickle.loads(pickle.dumps(ck["w"])), copy.deepcopy(ck["w"])
    assert [bytes_for_a_row(tensor) for tensor in copies] == [ROW, ROW]


@forks
def test_so_does_a_fork(path):
    def child():
        assert bytes_for_a_row(ck["w"]) == ROW

    with ptfmt.open(path) as ck:
        ck["w"][0]
        assert status_of(in_child(child)) == 0


@posix
@threads
def test_threads_that_slice_at_once_share_one_check(path):
    with ptfmt.open(path) as ck, ThreadPoolExecutor(8) as pool:
        total = bytes_read_by(lambda: list(pool.map(ck["w"].__getitem__, range(8))))
    assert 2 * MiB <= total < 2 * MiB + 8 * KiB


@pytest.mark.parametrize("nbytes", [1 * MiB, 20 * MiB])
def test_the_check_reports_its_progress_on_the_callers_thread(nbytes):
    calls = []

    def progress(done, total):
        calls.append((threading.get_ident(), done, total))

    with ptfmt.open(io.BytesIO(pt(values_of(nbytes))), progress=progress) as ck:
        ck["w"][3]
        count = len(calls)
        ck["w"][4]
    assert len(calls) == count
    assert calls == sorted(calls) and calls[-1] == (threading.get_ident(), nbytes, nbytes)
    assert {thread for thread, _, _ in calls} == {threading.get_ident()}
