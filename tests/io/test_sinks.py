"""What saving does to the target, whatever that is, and the threads that move the bytes."""

import errno
import gc
import gzip
import io
import itertools
import os
import signal
import stat
import struct
import sys
import tempfile
import threading
import time
import zipfile

import numpy as np
import pytest

import ptfmt
from ptfmt._io import sink
from ptfmt._io.threads import Meter, run_jobs
from tests.support.archives import unzipped, zipped
from tests.support.faults import DATA, OLD, SEALED, intercepted
from tests.support.marks import posix, symlinks, threads, wide_addresses
from tests.support.processes import forks, in_child, status_of
from tests.support.saving import saved


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(OLD)
    return path


def assert_is_data(loaded):
    assert list(loaded) == list(DATA)
    assert all(np.array_equal(loaded[name], DATA[name]) for name in DATA)


def durable_steps(action):
    steps = []

    def note(name, real, *args):
        is_folder = name == "fsync" and stat.S_ISDIR(os.fstat(args[0]).st_mode)
        steps.append("sync the folder" if is_folder else name)
        return real(*args)

    with intercepted(note, ["pwrite", "fsync", "replace"]):
        action()
    return [step for step, _ in itertools.groupby(steps)]


@posix
def test_data_is_synced_before_the_rename_and_the_folder_after(path):
    synced, unsynced = ["pwrite", "fsync", "replace", "sync the folder"], ["pwrite", "replace"]
    assert durable_steps(lambda: ptfmt.save(DATA, path)) == synced
    assert durable_steps(lambda: ptfmt.save(DATA, path, fsync=False)) == unsynced
    assert durable_steps(lambda: ptfmt.save(DATA, path.with_name("new"))) == unsynced
    assert durable_steps(lambda: ptfmt.save(DATA, path.with_name("newer"), fsync=True)) == synced


@posix
def test_short_writes_and_reads_are_continued(path):
    def shorten(name, real, descriptor, data, offset):
        if name == "pwrite":
            return real(descriptor, data[: len(data) // 3 + 1], offset)
        return real(descriptor, [data[0][: len(data[0]) // 3 + 1]], offset)

    with intercepted(shorten, [name for name in ("pwrite", "preadv") if hasattr(os, name)]):
        ptfmt.save(DATA, path)
        assert path.read_bytes() == SEALED
        assert_is_data(ptfmt.load(path))


class Trickle(io.RawIOBase):
    """Takes and gives a few bytes at a time, as a socket may."""

    def __init__(self, data=b""):
        self.inner = io.BytesIO(data)

    def write(self, data):
        return self.inner.write(data[:70_001])

    def readinto(self, out):
        return self.inner.readinto(memoryview(out)[:70_001])


def test_streams_that_move_a_little_at_a_time():
    stream = Trickle()
    ptfmt.save(DATA, stream, name="model")
    assert stream.inner.getvalue() == SEALED
    assert_is_data(ptfmt.load(Trickle(SEALED)))


@posix
@wide_addresses
def test_no_write_is_longer_than_every_system_takes():
    lengths = []
    untouched = np.zeros((2 << 30) + 5, np.uint8)  # address space only
    with intercepted(lambda _, __, *args: lengths.append(len(args[1])) or lengths[-1], ["pwrite"]):
        sink.write_fully(-1, 0, untouched.data, threading.Lock())
    assert sum(lengths) == untouched.size and max(lengths) < 1 << 31


@posix
def test_a_write_that_takes_nothing_is_an_error_and_not_a_hang(path):
    with intercepted(lambda *_: 0, ["pwrite"]), pytest.raises(OSError, match="took no bytes"):
        ptfmt.save(DATA, path)
    assert path.read_bytes() == OLD


@forks
def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    import resource

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    data = saved({"w": np.ones(1 << 17)})

    def unpack_too_much():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for source in (gzip.compress(data), zipped(unzipped(data), zipfile.ZIP_DEFLATED)):
            with pytest.raises(OSError, match=r"temporary folder.*TMPDIR") as caught:
                ptfmt.open(source)["w"][-1]
            assert caught.value.filename == str(tmp_path)

    assert status_of(in_child(unpack_too_much)) == 0


@forks
def test_a_real_limit_on_space_keeps_the_old_file(path):
    import resource

    def save_too_much():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(OSError, match=r"model\.pt'") as caught:
            ptfmt.save(DATA, path)
        assert caught.value.errno == errno.EFBIG

    assert status_of(in_child(save_too_much)) == 0
    assert path.read_bytes() == OLD
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_device_is_written_to_and_never_replaced():
    def refuse(*_):
        raise AssertionError("a device was about to be replaced")

    with intercepted(refuse, ["replace"]):
        ptfmt.save(DATA, os.devnull)
        with pytest.raises(OSError) as caught:
            ptfmt.save(DATA, "/dev/full")
    assert caught.value.errno == errno.ENOSPC


@forks
def test_a_named_pipe_gets_the_bytes(tmp_path):
    pipe = tmp_path / "model.pt"
    os.mkfifo(pipe)
    child = in_child(lambda: ptfmt.save(DATA, pipe))
    assert pipe.read_bytes() == SEALED
    assert status_of(child) == 0 and pipe.is_fifo()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd")
def test_a_file_with_no_name_is_written_in_place(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        ptfmt.save(DATA, f"/dev/fd/{file.fileno()}", name="model")
        assert file.read() == SEALED
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("dangling", [False, True])
@symlinks
def test_a_symlink_stays_and_its_target_is_replaced(path, dangling):
    link = path.parent / "links" / path.name
    link.parent.mkdir()
    link.symlink_to(f"../{path.name}")
    if dangling:
        path.unlink()
    ptfmt.save(DATA, link)
    assert link.is_symlink() and path.read_bytes() == SEALED


@symlinks
def test_a_loop_of_symlinks_is_an_error(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError) as caught:
        ptfmt.save(DATA, tmp_path / "loop")
    assert caught.value.errno == errno.ELOOP


def test_a_missing_folder_is_reported_with_the_callers_path(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        ptfmt.save(DATA, tmp_path / "absent" / "model.pt")
    assert caught.value.filename == str(tmp_path / "absent" / "model.pt")


def test_the_longest_name_leaves_room_for_a_temporary_one(tmp_path):
    path = tmp_path / ("\U0001f424" * 63 + ".pt")
    ptfmt.save(DATA, path, name="model")
    assert path.read_bytes() == SEALED


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755])
@posix
def test_permissions_are_kept_and_never_wider_on_the_way(path, mode):
    path.chmod(mode)
    modes = set()

    def note(name, real, *args):
        modes.add(stat.S_IMODE(os.stat(args[0]).st_mode))
        return real(*args)

    with intercepted(note, ["chmod", "pwrite"]):
        ptfmt.save(DATA, path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert modes == {0o600, mode}


@forks
def test_a_new_file_follows_the_umask(tmp_path):
    def save():
        os.umask(0o027)
        ptfmt.save(DATA, tmp_path / "new.pt")

    assert status_of(in_child(save)) == 0
    assert stat.S_IMODE((tmp_path / "new.pt").stat().st_mode) == 0o640


@posix
def test_the_owner_is_kept_where_that_is_allowed(path):
    owner = (4321, 8765) if os.geteuid() == 0 else (os.geteuid(), os.getgroups()[-1])
    os.chown(path, *owner)
    ptfmt.save(DATA, path)
    assert (path.stat().st_uid, path.stat().st_gid) == owner


@pytest.mark.skipif(not hasattr(os, "getxattr"), reason="needs Linux")
def test_an_access_list_is_kept(path):
    """The calls are stood in for, since not every file system has such lists."""
    lists = {str(path): struct.pack("<IHHI", 2, 2, 6, 4321)}

    def keep(name, real, where, attribute, *value):
        assert attribute == "system.posix_acl_access"
        return lists.setdefault(where, *value)

    with intercepted(keep, ["getxattr", "setxattr"]):
        ptfmt.save(DATA, path)
    assert list(lists.values()) == [lists[str(path)]] * 2


def test_a_file_that_may_not_be_written_is_not_replaced(path, monkeypatch):
    path.chmod(0o444)
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # whom the system lets write anything
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError):
        ptfmt.save(DATA, path)
    assert path.read_bytes() == OLD


@posix
def test_saving_over_a_mapped_source(path):
    path.write_bytes(SEALED)
    mapped = ptfmt.load(path, mmap=True)
    ptfmt.save({"less": mapped["large"][:5]}, path)
    assert_is_data(mapped)
    assert ptfmt.load(path)["less"].tolist() == [1, 2, 3, 4, 5]


def test_mapped_arrays_outlive_their_checkpoint(path):
    path.write_bytes(SEALED)
    with ptfmt.open(path, mmap=True) as opened:
        array = opened["large"].numpy()
    del opened
    gc.collect()
    assert np.array_equal(array, DATA["large"])
    assert not array.flags.writeable


def test_a_file_cut_short_while_it_is_open_is_an_error(path):
    path.write_bytes(SEALED)
    with ptfmt.open(path) as opened:
        os.truncate(path, 100_000)
        with pytest.raises(ptfmt.CorruptError, match=r"'large'.*changed after it was opened"):
            opened["large"].numpy()


@forks
def test_racing_savers_leave_one_whole_file(path):
    def save_often(number):
        for _ in range(15):
            ptfmt.save([np.full(300_000, number, np.int32)] * 2, path, fsync=False)

    save_often(0)
    children = [in_child(lambda n=number: save_often(n)) for number in (1, 2)]
    for _ in range(60):
        first, second = ptfmt.load(path)
        assert first.min() == second.max()
    assert [status_of(child) for child in children] == [0, 0]
    assert ptfmt.load(path)[0][0] in (1, 2)
    assert os.listdir(path.parent) == [path.name]


@forks
def test_ctrl_c_at_every_line_of_the_sink(path):
    # Raising inside a handler's last line can leave its exception set for the whole process.
    assert status_of(in_child(lambda: interrupt_every_line(path))) == 0


def interrupt_every_line(path):
    new = io.BytesIO()
    ptfmt.save(DATA["a"], new, name="model")
    for number in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, lines=lines, number=number):
            if frame.f_code.co_filename != sink.__file__:
                return None
            if event == "line" and next(lines) == number:
                raise KeyboardInterrupt
            return trace

        path.write_bytes(OLD)
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            ptfmt.save(DATA["a"], path)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        if len(os.listdir(path.parent)) > 1:
            gc.collect()
        assert os.listdir(path.parent) == [path.name]
        assert path.read_bytes() in (OLD, new.getvalue())
        if next(lines) <= number:
            break
    assert number > 50


def test_each_job_runs_once_and_progress_stays_on_the_callers_thread():
    done, reports = [], []
    jobs = [lambda n=n: time.sleep(0.001) or done.append(n) or meter.advance(1) for n in range(100)]
    meter = Meter(lambda *counts: reports.append((threading.get_ident(), *counts)), 100)
    run_jobs(jobs, 4)
    meter.report()
    assert sorted(done) == list(range(100))
    assert reports == sorted(reports) and reports[-1] == (threading.get_ident(), 100, 100)
    assert len({report[0] for report in reports}) == 1


@threads
def test_a_failure_on_another_thread_is_raised_and_stops_the_rest():
    failed, started = threading.Event(), []

    def job():
        started.append(None)
        if threading.current_thread() is not threading.main_thread():
            failed.set()
            raise IndexError("from a job")
        failed.wait()
        time.sleep(0.001)

    with pytest.raises(IndexError, match="from a job"):
        run_jobs([job] * 10_000, 4)
    assert len(started) < 10_000


@posix
def test_a_signal_does_not_cut_short_the_wait_for_a_thread():
    """The thread may still be writing to a descriptor that the caller would go on to close."""
    taken, ended = threading.Event(), []

    def job():
        if threading.current_thread() is threading.main_thread():
            taken.wait()
        elif not taken.is_set():
            taken.set()
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.1)
            ended.append(True)

    earlier = signal.signal(signal.SIGUSR1, lambda *_: sys.exit("stopped"))
    try:
        with pytest.raises(SystemExit, match="stopped"):
            run_jobs([job, job], 4)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert ended


def test_a_progress_callback_that_raises_cancels_the_save(path):
    with pytest.raises(ZeroDivisionError):
        ptfmt.save(DATA, path, progress=lambda *_: 1 / 0)
    assert path.read_bytes() == OLD
    assert os.listdir(path.parent) == [path.name]
