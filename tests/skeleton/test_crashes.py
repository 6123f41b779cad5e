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
from ptfmt._skeleton.journal import format_log, parse_header, parse_log
from tests.support.marks import posix
from tests.support.processes import forks, in_child, status_of
from tests.support.skeletons import (
    BLANK,
    CHANGING_CALLS,
    DATA,
    B,
    W,
    assert_sealed,
    fill,
    journal_of,
    killed_at,
    logs_of,
    missing,
    plain,
    resume,
)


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
        ptfmt.create(BLANK, path)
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
        ptfmt.create(BLANK, path)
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
        ptfmt.create(BLANK, path)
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
def test_create_killed_at_any_step_leaves_the_old_skeleton_or_the_new(path):
    outcomes = set()
    for step in itertools.count():
        ptfmt.create(BLANK, path)
        fill(path, "w")
        killed = killed_at(step, lambda: ptfmt.create(BLANK, path))
        outcomes.add(tuple(missing(path)))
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
            session._pending.clear()
            session.file.close()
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
            skeleton = os.path.samestat(os.fstat(descriptor), path.stat())
            if skeleton or (name == "pwrite" and b"busy" not in bytes(args[0])):
                events.append(name if skeleton else bytes(args[0]).split()[1].decode())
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


def test_a_log_written_from_the_documentation(path):
    place = ptfmt.plan(BLANK, name="model").tensors["w"]
    with open(path, "r+b") as file:
        file.seek(place.offset)
        file.write(W.tobytes())
    text = f"fill 1 4 {place.offset + 8} 12 6x32 {place.offset + 8}=00004040".encode()
    log = journal_of(path) / "1" / "0123456789abcdef.log"
    log.write_bytes(b"%08x %b\n" % (zlib.crc32(text), text))
    with ptfmt.open(path) as ck:
        assert [c for c in range(8) if ck["w"].is_filled(np.s_[:, c])] == [2, 3, 4]


words = st.sampled_from(["0", "1", "7", "64", "9" * 19, "2x8", "3x1", "0x4", "9=01", "1=", "-1"])
texts = st.tuples(st.sampled_from(["fill", "void", "busy", "idle"]), st.lists(words, max_size=7))
lines = texts.map(lambda t: " ".join([t[0], *t[1]]).encode()).map(
    lambda text: b"%08x %b\n" % (zlib.crc32(text), text)
)


@given(st.lists(lines | st.binary(max_size=20)).map(b"".join))
def test_the_parsers_take_any_bytes(data):
    written = format_log(parse_log(data, 1000))
    assert format_log(parse_log(written, 1000)) == written
    with pytest.raises(ptfmt.CorruptError):
        parse_header(data)


def test_a_header_from_another_version_or_damaged(path):
    header = journal_of(path) / "1" / "header.json"
    header.write_text(json.dumps({**json.loads(header.read_text()), "version": 2}))
    with pytest.raises(ptfmt.UnsupportedError, match=r"version is 2.*upgrade"):
        ptfmt.load(path)
    header.write_text("[" * 5000)
    with pytest.raises(ptfmt.CorruptError, match=r"model\.pt\.journal.*header is damaged"):
        ptfmt.open(path, "r+")
    ptfmt.create(BLANK, path)
    resume(path)
    assert_sealed(path)


def test_only_ptfmts_own_files_are_removed(path):
    (journal_of(path) / "notes.txt").write_text("mine")
    resume(path)
    assert path.read_bytes() == plain() and os.listdir(journal_of(path)) == ["notes.txt"]


@posix
def test_the_journal_of_a_private_skeleton_is_private(path):
    path.chmod(0o600)
    ptfmt.create(BLANK, path)
    assert [folder.stat().st_mode & 0o777 for folder in journal_of(path).iterdir()] == [0o700]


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
        ptfmt.create(BLANK, path)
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
    assert step > 6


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
        ptfmt.create(BLANK, path)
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
