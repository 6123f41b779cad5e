"""A forked reader gets the right values or a clear error, and never waits for a thread it lacks."""

import gzip
import io
import os
import signal
import tempfile
import threading
import zipfile

import numpy as np
import pytest

import ptfmt
from ptfmt._io.forks import lock_between_forks
from tests.support.archives import put, unzipped, zipped
from tests.support.faults import intercepted
from tests.support.processes import forks, in_child, status_of
from tests.support.saving import saved

pytestmark = forks

TABLE = np.arange(256 * 1024, dtype=np.int32).reshape(256, 1024)
FILE = saved({"table": TABLE})


def read_rows(checkpoint, seed=0):
    for row in np.random.default_rng(seed).integers(0, len(TABLE), 200):
        assert np.array_equal(checkpoint["table"][row], TABLE[row])


def rolled_over():
    return tempfile.SpooledTemporaryFile(1)


@pytest.mark.parametrize(
    "make", [io.BytesIO, tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile, rolled_over]
)
def test_objects_that_can_be_shared_give_the_right_rows(make):
    with make() as file:
        file.write(FILE)
        file.seek(0)
        with ptfmt.open(file) as checkpoint:
            children = [in_child(lambda n=n: read_rows(checkpoint, n)) for n in (1, 2, 3)]
            read_rows(checkpoint)
            assert [status_of(child) for child in children] == [0, 0, 0]


@pytest.mark.parametrize("kind", ["gzip", "zip"])
def test_other_objects_are_refused_in_the_child_and_left_where_they_stand(kind, tmp_path):
    path = put(tmp_path, gzip.compress(FILE, 1) if kind == "gzip" else zipped({"in": FILE}))

    def refused():
        with pytest.raises(ptfmt.UnsupportedError, match=r"forked process.*by its path"):
            checkpoint["table"][3]
        checkpoint.close()

    with open(path, "rb") as outer:
        file = gzip.open(outer) if kind == "gzip" else zipfile.ZipFile(outer).open("in")  # noqa: SIM115
        with file, ptfmt.open(file) as checkpoint:
            assert np.array_equal(checkpoint["table"][100], TABLE[100])
            position = os.lseek(outer.fileno(), 0, os.SEEK_CUR)
            assert status_of(in_child(refused)) == 0
            assert os.lseek(outer.fileno(), 0, os.SEEK_CUR) == position
            assert np.array_equal(checkpoint["table"][101], TABLE[101])


class Stall:
    """Holds the first thread but the main one that calls it, until `fork_meanwhile` is done."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self):
        if threading.current_thread().name == "stalled":
            self.reached.set()
            self.released.wait()

    def fork_meanwhile(self, work):
        def in_time():
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()

        thread = threading.Thread(target=work, name="stalled")
        thread.start()
        try:
            assert self.reached.wait(60)
            return status_of(in_child(in_time))
        finally:
            self.released.set()
            thread.join()


def test_a_fork_while_a_thread_reads_an_object():
    stall = Stall()

    class Slow(io.BytesIO):
        def readinto(self, out):
            stall()
            return super().readinto(out)

    with ptfmt.open(Slow(FILE)) as checkpoint:
        assert stall.fork_meanwhile(lambda: read_rows(checkpoint)) == 0


def test_a_fork_while_a_thread_decompresses(tmp_path):
    stall = Stall()
    path = put(tmp_path, zipped(unzipped(FILE), zipfile.ZIP_DEFLATED))
    with (
        ptfmt.open(path) as checkpoint,
        intercepted(lambda _, real, *args: stall() or real(*args), ["preadv"]),
    ):
        assert stall.fork_meanwhile(lambda: read_rows(checkpoint)) == 0


def test_a_fork_waits_for_the_lock_of_a_module():
    lock = lock_between_forks()
    lock.acquire()
    holder = threading.Timer(0.05, lock.release)
    holder.start()

    def find_it_free():
        assert not lock.locked()

    assert status_of(in_child(find_it_free)) == 0
    holder.join()
    assert not lock.locked()


def test_a_fork_while_a_thread_opens_a_shard(tmp_path):
    stall = Stall()
    (tmp_path / "one.bin").write_bytes(FILE)
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"table": "one.bin"}}')
    with (
        ptfmt.open(tmp_path) as checkpoint,
        intercepted(lambda _, real, *args: stall() or real(*args), ["pread"]),
    ):
        assert stall.fork_meanwhile(lambda: read_rows(checkpoint)) == 0
