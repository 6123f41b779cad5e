"""Every way of writing, stopped at every system call by an error, by Ctrl-C and by kill -9."""

import errno
import io
import itertools
import os
import shutil
import signal
import threading

import numpy as np
import pytest

import ptfmt
from tests.support.faults import (
    CALLS,
    CHANGES,
    DATA,
    OLD,
    at_call,
    full_disk,
    interrupt,
    kill,
)
from tests.support.marks import slow_unless
from tests.support.processes import in_child, status_of
from tests.support.saving import saved
from tests.support.skeletons import file_of

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")

BLANK = {name: ptfmt.empty(DATA[name].shape, DATA[name].dtype) for name in "ab"}
PARTS = [
    ("a", np.s_[:2]),
    ("b", np.s_[:, 1:]),
    ("a", np.s_[2:]),
    ("b", np.s_[:, :1]),
]


def bytes_of(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


FINALIZED = saved({n: DATA[n] for n in BLANK}, name="model")


@pytest.fixture(autouse=True)
def _quick_syncs(monkeypatch):
    """The calls are still made and failed. Only a cut in power would show what they do."""
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, name, lambda descriptor: None, raising=False)


def fill(path, parts=PARTS):
    with ptfmt.open(path, "r+") as skeleton:
        for name, index in parts:
            if not skeleton[name].is_filled(index):
                skeleton[name][index] = DATA[name][index]


def filled_parts(path):
    """What the skeleton says is filled, which must then be right."""
    with ptfmt.open(path, "r+") as skeleton:
        filled = [part for part in PARTS if skeleton[part[0]].is_filled(part[1])]
        for name, index in filled:
            assert np.array_equal(skeleton[name][index], DATA[name][index])
    return filled


def complete(path):
    fill(path)
    ptfmt.finalize(path)
    assert path.read_bytes() == FINALIZED


class Save:
    old = OLD

    def prepare(self, path):
        if self.old:
            path.write_bytes(self.old)
            os.link(path, path.with_name("old"))

    def act(self, target):
        ptfmt.save(DATA, target, name="model")

    def judge(self, path, finished):
        found = path.read_bytes() if path.exists() else None
        assert found == bytes_of(self.act) or (found == self.old and not finished)
        assert not self.old or path.with_name("old").read_bytes() == self.old


class SaveAnew(Save):
    old = None


class Write(Save):
    def act(self, target):
        with ptfmt.Writer(target, name="model") as writer:
            for name, array in DATA.items():
                writer[name] = array


class SaveOverItsSource(Save):
    old = saved(DATA, name="earlier")

    def act(self, target):
        with ptfmt.open(self.old if isinstance(target, io.BytesIO) else target) as source:
            ptfmt.save(source.tree, target, name="model")


class Create:
    def prepare(self, path):
        path.write_bytes(OLD)

    def act(self, path):
        ptfmt.create(BLANK, path, preallocate=True)

    def judge(self, path, finished):
        assert path.read_bytes() == OLD
        if finished or file_of(path) != path:
            assert filled_parts(path) == []
            complete(path)


class CreateOverASkeleton(Create):
    def prepare(self, path):
        ptfmt.create(BLANK, path)
        fill(path, PARTS[:2])

    def judge(self, path, finished):
        if not file_of(path).exists():
            assert not finished
            ptfmt.create(BLANK, path, resume=True)
        assert filled_parts(path) in ([[]] if finished else [[], PARTS[:2]])
        complete(path)


class Fill:
    def prepare(self, path):
        ptfmt.create(BLANK, path)
        fill(path, PARTS[:1])

    def act(self, path):
        fill(path)

    def judge(self, path, finished):
        filled = filled_parts(path)
        assert filled == PARTS if finished else PARTS[0] in filled
        if filled != PARTS:
            with pytest.raises(ptfmt.NoDataError):
                ptfmt.load(path)
            with pytest.raises(ptfmt.NoDataError):
                ptfmt.finalize(path)
        complete(path)


class Finalize:
    def prepare(self, path):
        ptfmt.create(BLANK, path)
        fill(path)

    def act(self, path):
        ptfmt.finalize(path)

    def judge(self, path, finished):
        assert path.read_bytes() == FINALIZED if path.exists() else not finished
        ptfmt.finalize(path)
        assert path.read_bytes() == FINALIZED


WHOLE_FILES = [Save, SaveAnew, Write, SaveOverItsSource]
SCENARIOS = slow_unless(WHOLE_FILES, [*WHOLE_FILES, Create, CreateOverASkeleton, Fill, Finalize])


def attempts(scenario, folder):
    for number in itertools.count():
        path = folder / str(number) / "model.pt"
        path.parent.mkdir()
        scenario.prepare(path)
        yield number, path
        shutil.rmtree(path.parent)


@pytest.mark.parametrize("fault", [full_disk, interrupt])
@pytest.mark.parametrize("kind", SCENARIOS)
def test_a_failure_at_every_call(kind, fault, tmp_path):
    scenario, threads, raised = kind(), threading.active_count(), 0
    for number, path in attempts(scenario, tmp_path):
        failure = None
        with at_call(number, fault, CHANGES if fault is interrupt else CALLS) as calls:
            try:
                scenario.act(path)
            except (OSError, KeyboardInterrupt) as error:
                failure = error  # kept, so that no finalizer can do the cleaning up
        if len(calls) <= number:
            break
        raised += failure is not None
        if fault is interrupt:
            assert type(failure) is KeyboardInterrupt
        elif failure is not None:
            assert failure.errno == errno.ENOSPC
        else:  # only a question, or a courtesy, may fail unseen
            assert calls[number] in ("stat", "chown")
        assert not list(path.parent.rglob("*.tmp")), calls
        assert threading.active_count() == threads
        scenario.judge(path, finished=failure is None)
    assert failure is None and raised >= 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCENARIOS)
def test_a_kill_at_every_call(kind, tmp_path):
    scenario = kind()
    for number, path in attempts(scenario, tmp_path):

        def act(number=number, path=path):
            with at_call(number, kill, CHANGES):
                scenario.act(path)

        status = status_of(in_child(act))
        assert status in (0, -signal.SIGKILL)
        scenario.judge(path, finished=status == 0)
        if status == 0:
            break
    assert number >= 5
