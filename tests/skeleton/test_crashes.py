"""Kills, torn lines and full disks lose nothing that was flushed, and claim nothing else."""

import errno
import itertools
import json
import os
import signal
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from tests.support.marks import posix
from tests.support.processes import forks, in_child, status_of
from tests.support.skeletons import (
    BLANK,
    CHANGING_CALLS,
    DATA,
    B,
    W,
    assert_sealed,
    file_of,
    fill,
    folder_of,
    journal_of,
    killed_at,
    logs_of,
    missing,
    plain,
    resume,
    write_at,
)


def start_again(path):
    path.unlink(missing_ok=True)
    ptfmt.create(BLANK, path)


def assert_claims_are_true(path, *versions):
    """Whatever is said to be filled holds all of one version of its row."""
    with ptfmt.open(path) as ck:
        for row in filter(ck["w"].is_filled, range(len(W))):
            assert any(np.array_equal(ck["w"][row], version[row]) for version in versions)


@forks
def test_a_writer_killed_at_any_step_leaves_only_its_range_missing(path):
    def work():
        with ptfmt.open(path, "r+") as ck:
            ck["w"][:2, :4] = W[:2, :4]
            ck.flush()
            ck["w"][2:] = W[2:]

    outcomes = set()
    for step in itertools.count():
        start_again(path)
        fill(path, "b")
        killed = killed_at(step, work)
        with ptfmt.open(path) as ck:
            outcomes.add((ck["w"].is_filled(np.s_[:2, :4]), ck["w"].is_filled(np.s_[2:])))
            assert np.array_equal(ck["b"], B)
        resume(path)
        assert_sealed(path)
        if not killed:
            break
    assert outcomes == {(False, False), (True, False), (True, True)}


@forks
def test_a_killed_overwrite_never_leaves_a_mix(path):
    newer = {**DATA, "w": np.vstack([W[:4], -W[4:]])}
    for step in itertools.count():
        start_again(path)
        fill(path, "w")
        killed = killed_at(step, lambda: fill(path, "w", np.s_[4:, ::-1], newer))
        assert_claims_are_true(path, W, newer["w"])
        with ptfmt.open(path) as ck:
            assert ck["w"].is_filled(np.s_[:4])
        if not killed:
            break
    assert step > 4


@pytest.mark.slow
@forks
@pytest.mark.parametrize("assume_filled", [False, True])
def test_finalize_killed_at_any_step_can_be_run_again(path, assume_filled):
    for step in itertools.count():
        start_again(path)
        fill(path, "w")
        fill(path, "b")
        killed = killed_at(step, lambda: ptfmt.finalize(path, assume_filled=assume_filled))
        assert np.array_equal(ptfmt.load(path)["w"], W)
        ptfmt.finalize(path)
        assert_sealed(path)
        if not killed:
            break
    assert step > 10


@pytest.mark.slow
@forks
def test_create_killed_at_any_step_leaves_the_old_skeleton_the_new_or_none(path):
    outcomes = set()
    for step in itertools.count():
        start_again(path)
        fill(path, "w")
        killed = killed_at(step, lambda: ptfmt.create(BLANK, path))
        try:
            outcomes.add(tuple(missing(path)))
        except FileNotFoundError:
            ptfmt.create(BLANK, path, resume=True)
        resume(path)
        assert_sealed(path)
        if not killed:
            break
    assert outcomes == {("b",), ("w", "b")}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_writers_that_overwrite_each_other_and_die(path, seed):
    """After each turn, every handle and every newcomer must agree with a flag for each element."""
    random, filled, values = np.random.default_rng(seed), np.zeros(W.shape, bool), np.zeros_like(W)
    handles = [ptfmt.open(path, "r+") for _ in range(3)]

    def any_index():
        starts = [int(random.integers(size)) for size in W.shape]
        return tuple(slice(at, at + random.integers(1, 9), random.integers(1, 3)) for at in starts)

    for turn in range(1, 25):
        number, written = random.integers(3), np.zeros(W.shape, bool)
        for index in (any_index() for _ in range(random.integers(1, 4))):
            values[index], written[index] = turn * random.integers(2), True
            handles[number]["w"][index] = values[index]
        filled[written] = survives = random.integers(4) > 0
        if not survives:
            session = handles[number]._opened.fills.store.session
            session._pending, session._rows = [], None
            session.close()
            handles[number] = ptfmt.open(path, "r+")
        handles[number].flush()
        with ptfmt.open(path) as newcomer:
            for ck in (newcomer, handles[random.integers(3)]):
                assert ck._opened.fills.filled_bytes() == (4 * filled.sum(), W.nbytes + B.nbytes)
                index = any_index()
                assert ck["w"].is_filled(index) == filled[index].all()
                if filled[index].all():
                    assert np.array_equal(ck["w"][index], values[index])
    for ck in handles:
        ck.close()


def test_an_interrupted_finalize_lets_filling_go_on(path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    fill(path, "w", data={"w": -W})
    fill(path, "b")
    with pytest.raises(KeyboardInterrupt):
        ptfmt.finalize(path, progress=interrupt)
    fill(path, "w")
    ptfmt.finalize(path)
    assert_sealed(path)


@posix
def test_data_is_synced_before_it_is_logged(path, monkeypatch):
    events = []

    def watch(name):
        def call(descriptor, *args):
            skeleton = os.path.samestat(os.fstat(descriptor), file_of(path).stat())
            if skeleton or name == "pwrite":
                events.append(name if skeleton else bytes(args[0]).split()[3].decode())
            elif events[-1:] in (["void"], ["fill"]):
                events.append("log synced")
            return real(descriptor, *args)

        real = getattr(os, name)
        monkeypatch.setattr(os, name, call)

    fill(path, "b")
    sync = "fdatasync" if hasattr(os, "fdatasync") else "fsync"
    watch("pwrite")
    watch(sync)
    fill(path, "b")
    assert events == ["void", "log synced", "pwrite", sync, "fill", "log synced"]


@pytest.mark.slow
def test_a_log_torn_at_any_byte_keeps_its_whole_lines(path):
    with ptfmt.open(path, "r+") as ck:
        for row in (0, 2, 4):
            ck["w"][row] = W[row]
            ck.flush()
    (log,) = logs_of(path)
    log.with_suffix(".busy").touch()  # Its writer was killed.
    whole = log.read_bytes()
    for length in range(len(whole), whole.index(b"\n"), -1):
        os.truncate(log, length)
        os.truncate(log, length + length % 2 * 50)  # a crash may leave zeros
        fills = whole[: whole.rfind(b"\n", 0, length)].count(b"fill")
        with ptfmt.open(path) as ck:
            assert [*filter(ck["w"].is_filled, range(6))] == [0, 2, 4][:fills]
    log.write_bytes(whole[: whole.rindex(b"fill") + 12])
    resume(path)
    assert_sealed(path)


def test_a_damaged_line_claims_nothing(path):
    with ptfmt.open(path, "r+") as ck:
        ck["w"][0], ck["b"] = W[0], B
    (log,) = logs_of(path)
    assert log.read_bytes().count(b" 32 ") == 1
    log.write_bytes(log.read_bytes().replace(b" 32 ", b" 64 "))
    with ptfmt.open(path) as ck:
        assert not ck["w"].is_filled(1) and ck["b"].is_filled()


def line_of(text):
    return b"%08x %b\n" % (zlib.crc32(text), text)


def test_a_log_written_from_the_specification(path):
    columns = np.zeros_like(W)
    columns[:, 2:5] = W[:, 2:5]
    write_at(file_of(path), ptfmt.plan(BLANK, name="model").tensors["w"].offset, W.tobytes())
    crc = zlib.crc32(columns.tobytes()[8:180], 0xFFFFFFFF) ^ 0xFFFFFFFF
    log = journal_of(path) / "1" / "0123456789abcdef.log"
    log.write_bytes(line_of(b"0 4 fill 1 8 12 6x32 =%08x" % crc))
    with ptfmt.open(path) as ck:
        assert [c for c in range(8) if ck["w"].is_filled(np.s_[:, c])] == [2, 3, 4]
        assert np.array_equal(ck["w"][:, 2:5], W[:, 2:5])


words = st.sampled_from(["0", "1", "7", "64", "9" * 19, "2x8", "3x1", "0x4", "-1", "1@0=0000000a"])
kinds = st.sampled_from(["0 4 fill 1 {} =00000001", "0 4 void 2 {}", "0 99 fill 1 {}", "{}"])
texts = st.builds(str.format, kinds, st.lists(words, min_size=2, max_size=4).map(" ".join))


@given(st.lists(texts.map(str.encode).map(line_of) | st.binary(max_size=20)).map(b"".join))
def test_no_log_makes_zeros_pass_for_other_values(tmp_path_factory, data):
    ptfmt.create(BLANK, path := tmp_path_factory.mktemp("log") / "model.pt")
    (journal_of(path) / "1" / "0123456789abcdef.log").write_bytes(data)
    with ptfmt.open(path) as ck, pytest.raises(ptfmt.NoDataError):
        ck["w"][0, 0]


def test_a_header_from_another_version_or_damaged(path):
    header = journal_of(path) / "1" / "header.json"
    header.write_text(json.dumps({**json.loads(header.read_text()), "version": 3}))
    with pytest.raises(ptfmt.UnsupportedError, match=r"version is 3.*upgrade"):
        ptfmt.load(path)
    header.write_text("[" * 5000)
    with pytest.raises(ptfmt.CorruptError, match=r"model\.pt\.journal.*header is damaged"):
        ptfmt.open(path, "r+")
    ptfmt.create(BLANK, path)
    resume(path)
    assert_sealed(path)


def test_only_ptfmts_own_files_are_removed(path):
    for folder in journal_of(path), folder_of(path):
        (folder / "notes.txt").write_text("mine")
    resume(path)
    left = sorted(entry.name for entry in folder_of(path).rglob("*"))
    assert path.read_bytes() == plain() and left == ["model.pt.journal", "notes.txt", "notes.txt"]


@posix
def test_the_journal_of_a_private_skeleton_is_private(path):
    path.touch(0o600)
    ptfmt.create(BLANK, path)
    assert [folder.stat().st_mode & 0o777 for folder in journal_of(path).iterdir()] == [0o700]
    resume(path)
    assert path.stat().st_mode & 0o777 == 0o600


def failing_at(patch, step):
    """From the `step`th change to the file system on, the disk is full."""
    steps = itertools.count()

    def wrap(name, real):
        def call(*args, **keywords):
            needs_room = name not in ("unlink", "rmdir") and (
                name != "open" or args[1] & os.O_CREAT
            )
            if needs_room and (number := next(steps)) >= step:
                if name == "pwrite" and number == step and len(args[1]) > 1:
                    return real(args[0], args[1][: len(args[1]) // 2], args[2])
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args, **keywords)

        return call

    for name in filter(lambda name: hasattr(os, name), CHANGING_CALLS):
        patch.setattr(os, name, wrap(name, getattr(os, name)))


def test_after_a_full_disk_the_same_handle_carries_on(path, monkeypatch):
    for step in itertools.count():
        start_again(path)
        with ptfmt.open(path, "r+") as ck:
            ck["b"] = B
            ck.flush()
            with monkeypatch.context() as patch:
                failing_at(patch, step)
                try:
                    ck["w"][:3] = -W[:3]
                    ck["w"][:] = W
                    ck.flush()
                    break
                except OSError as error:
                    assert error.errno == errno.ENOSPC
            assert "b" not in missing(path)
            assert_claims_are_true(path, W, -W)
            ck["w"][:3] = W[:3]
            for row in range(3, 6):
                if not ck["w"].is_filled(row):
                    ck["w"][row] = W[row]
        ptfmt.finalize(path)
        assert_sealed(path)
    assert step > 4


def test_what_a_failed_sync_held_is_missing(path, monkeypatch):
    with ptfmt.open(path, "r+") as ck:
        ck["w"] = W
        with monkeypatch.context() as patch, pytest.raises(OSError):
            failing_at(patch, 0)
            ck.flush()
        assert ck.missing() == ["w", "b"]
    assert missing(path) == ["w", "b"]


def test_finalize_on_a_full_disk_can_be_run_again(path, monkeypatch):
    for step in itertools.count():
        start_again(path)
        fill(path, "w")
        fill(path, "b")
        with monkeypatch.context() as patch:
            failing_at(patch, step)
            try:
                ptfmt.finalize(path)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        ptfmt.finalize(path)
        assert_sealed(path)
    assert step > 10


@forks
def test_a_limit_that_the_system_enforces(path):
    import resource

    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with ptfmt.open(path, "r+") as ck:
            ck["w"][0] = W[0]
            ck.flush()
            limit = ck["w"].file_offset + 100
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            with pytest.raises(OSError):
                ck["w"][1:] = W[1:]

    assert status_of(in_child(work)) == 0
    with ptfmt.open(path) as ck:
        assert [*filter(ck["w"].is_filled, range(6))] == [0]
    resume(path)
    assert_sealed(path)


@posix
def test_short_writes_are_continued(path, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: real(fd, data[:3], offset))
    fill(path, "w", np.s_[:, :3])
    resume(path)
    assert_sealed(path)


@posix
def test_a_platform_without_positioned_writes(path, monkeypatch):
    monkeypatch.delattr(os, "pwrite")
    monkeypatch.delattr(os, "preadv")
    fill(path, "w", np.s_[:, :3])
    resume(path)
    assert_sealed(path)
