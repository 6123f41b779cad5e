"""`save_async`: the bytes of the call, one copy at a time, and no failure lost."""

import errno
import io
import json
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt._io.threads import SPAN
from ptfmt._storage.store import SMALL
from tests.io.test_object_stores import moto, s3  # noqa: F401
from tests.support.marks import processes, threads
from tests.support.memory import traced
from tests.support.processes import forks, in_child, status_of
from tests.support.saving import saved, torch_saved

from .tensors import quantized_tensors, sparse_tensors, tied_model

pytestmark = threads


class Held(io.BytesIO):
    """A file that takes nothing until it is released."""

    def __init__(self):
        super().__init__()
        self.released = threading.Event()

    def write(self, data):
        assert self.released.wait(60)
        return super().write(data)


class Full(io.BytesIO):
    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left")


@pytest.mark.parametrize("size", [0, 5, SMALL, SMALL + 2, SPAN + 6])
def test_the_file_has_the_values_of_the_call(size):
    array, file = np.arange(size).astype(np.uint8), Held()
    with ptfmt.open(saved({"w": array})) as checkpoint:
        obj = {"flat": array, "tied": array, "gaps": array[::2], "losses": [1.0]}
        obj |= {"lazy": ptfmt.lazy.astype(array, "int16"), "in a file": checkpoint["w"]}
        obj["meta"] = ptfmt.empty(3, "int8", device="meta")
        expected = saved(obj)
        future = ptfmt.save_async(obj, file)
    array += 1
    obj["losses"].append(2.0)
    assert not future.done() and not future.cancel()
    file.released.set()
    assert future.result().size == len(expected)
    assert file.getvalue() == expected


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_tensors(torch):
    model, file = tied_model(torch, torch.bfloat16), Held()
    obj = [
        model.state_dict(),
        torch.rand(SPAN // 3),
        sparse_tensors(torch),
        quantized_tensors(torch),
    ]
    expected = torch_saved(torch, obj)
    future = ptfmt.save_async(obj, file, whole_storages=True)
    obj[1].untyped_storage().resize_(0)
    model[0].weight.data += 1
    file.released.set()
    future.result()
    assert file.getvalue() == expected


@pytest.mark.parametrize("options", [{"skip_data": True}, {"name": "x", "alignment": 8}])
def test_it_takes_the_keywords_of_save(options):
    obj, file = {"w": np.ones(3)}, io.BytesIO()
    ptfmt.save_async(obj, file, **options).result()
    assert file.getvalue() == saved(obj, **options)


def test_what_save_refuses_raises_at_once(tmp_path):
    with pytest.raises(ptfmt.UnsupportedError, match=r"a\.pt.*'where'.*drop_foreign"):
        ptfmt.save_async({"where": tmp_path}, tmp_path / "a.pt")
    damaged = saved({"w": np.frombuffer(b"precious", np.uint8)}).replace(b"precious", b"Precious")
    with pytest.raises(ptfmt.CorruptError, match=r"'w'.*CRC"):
        ptfmt.save_async(ptfmt.open(damaged).tree, tmp_path / "a.pt")
    assert list(tmp_path.iterdir()) == []


def test_the_next_call_waits_and_there_is_one_copy_at_most():
    class Discarding:
        def write(self, data):
            assert released.wait(60)

    array, released = np.ones(4 * SPAN, np.uint8), threading.Event()
    with traced() as memory:
        failed = ptfmt.save_async(array, Full())
        assert failed.exception().errno == errno.ENOSPC
        first = ptfmt.save_async(array, Discarding())
        threading.Timer(0.1, released.set).start()
        second = ptfmt.save_async(array, Discarding())
        assert first.done()
        second.result()
    assert memory.held < array.nbytes / 4 and array.nbytes < memory.peak < 1.5 * array.nbytes


def test_the_callers_values_are_not_kept():
    array, file = np.ones(3), Held()
    reference, future = weakref.ref(array), ptfmt.save_async({"w": array}, file)
    del array
    is_kept = reference() is not None
    file.released.set()
    assert future.result() and not is_kept


def test_a_failure_is_raised_once():
    ptfmt.save_async([1], Full())
    with pytest.raises(OSError, match="No space"):
        ptfmt.save_async([2], io.BytesIO())
    with pytest.raises(OSError, match="No space"):
        ptfmt.save_async([3], Full()).result()
    seen = []
    ptfmt.save_async([4], Full()).add_done_callback(lambda done: seen.append(done.exception()))
    ptfmt.save_async([5], io.BytesIO()).result()
    assert seen[0].errno == errno.ENOSPC


def test_a_wait_that_times_out_collects_nothing():
    file = Held()
    future = ptfmt.save_async([1], file)
    with pytest.raises(Exception, match=r"^$"):  # TimeoutError, whose class moved in 3.11
        future.result(0)
    file.close()
    file.released.set()
    with pytest.raises(ValueError, match="closed"):
        ptfmt.save_async([2], io.BytesIO())


def test_a_later_save_of_the_same_path_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = threading.Event()
    future = ptfmt.save_async([np.ones(1)], "last.pt", progress=lambda *_: released.wait(60))
    monkeypatch.chdir(tmp_path.parent)
    threading.Timer(0.1, released.set).start()
    ptfmt.save("later", tmp_path / "last.pt")
    future.result()
    assert ptfmt.load(tmp_path / "last.pt") == "later"
    assert not Path("last.pt").exists()


@forks
def test_a_fork_does_not_wait_for_its_parents_save():
    file = Held()
    future = ptfmt.save_async([1], file)
    status = status_of(in_child(lambda: ptfmt.save_async([2], io.BytesIO()).result()))
    file.released.set()
    assert status == 0 and future.result()


PROGRAM = """
import atexit, json, multiprocessing, sys, time
import numpy, ptfmt

def save():
    options = {"storage_options": json.loads(sys.argv[3])} if sys.argv[3:] else {}
    slowly = lambda done, total: time.sleep(0.002)
    ptfmt.save_async([numpy.ones(1 << 22)], sys.argv[2], progress=slowly, **options)

if __name__ == "__main__":
    log = open("log", "w")
    atexit.register(log.write, "the other hooks ran")
    if sys.argv[1] == "main":
        save()
    elif sys.argv[1] == "atexit":
        atexit.register(save)
    else:
        child = multiprocessing.get_context(sys.argv[1]).Process(target=save)
        child.start()
        child.join()
        sys.exit(child.exitcode)
"""


def run_program(folder, *arguments):
    (folder / "program.py").write_text(PROGRAM)
    environment = os.environ | {"PYTHONPATH": str(Path(ptfmt.__file__).parents[1])}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "program.py", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@processes
@pytest.mark.parametrize("where", ["main", "atexit", pytest.param("fork", marks=forks)])
def test_the_process_waits_at_its_end(tmp_path, where):
    ended = run_program(tmp_path, where, "a.pt")
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ptfmt.load(tmp_path / "a.pt")[0].all()


@processes
@pytest.mark.parametrize("where", ["main", "spawn", pytest.param("fork", marks=forks)])
def test_a_failure_that_nobody_saw_fails_the_process(tmp_path, where):
    ended = run_program(tmp_path, where, "absent/a.pt")
    assert ended.returncode == 1
    assert "save_async did not save" in ended.stderr and "absent" in ended.stderr
    assert (tmp_path / "log").read_text() == "the other hooks ran"


@processes
@pytest.mark.needs("moto", "s3fs")
def test_an_upload_goes_on_at_the_end_of_the_process(tmp_path, s3):  # noqa: F811
    ended = run_program(tmp_path, "main", s3.url(), json.dumps(s3.options))
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ptfmt.load(s3.read())[0].all()


def by_writer(obj, path):
    with ptfmt.Writer(path) as writer:
        writer["v"] = obj["v"]


def by_skeleton(obj, path):
    ptfmt.create({"v": ptfmt.empty(4, "float64")}, path)
    with ptfmt.open(path, "r+") as checkpoint:
        checkpoint["v"] = obj["v"]
    ptfmt.finalize(path)


def by_patch(obj, path):
    ptfmt.unseal(path, "v")
    with ptfmt.open(path, "r+") as checkpoint:
        checkpoint["v"] = obj["v"]
    ptfmt.finalize(path)


@pytest.mark.parametrize("write", [ptfmt.save, ptfmt.convert, by_writer, by_skeleton, by_patch])
def test_it_never_replaces_a_later_checkpoint(tmp_path, write):
    path, has_ended = tmp_path / "a.pt", threading.Event()
    ptfmt.save({"v": np.full(4, 7.0)}, path)

    def dawdle(done, total):
        has_ended.wait(0.3 if done == total else 0)

    future = ptfmt.save_async({"v": np.zeros(4)}, path, progress=dawdle)
    write({"v": np.ones(4)}, path)
    has_ended.set()
    future.result()
    assert ptfmt.load(path)["v"].tolist() == [1] * 4
