"""Replacing a file that is being read, which Windows allows only once its readers let go."""

import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import ptfmt
from tests.support.marks import processes, threads

STATE = {"a": np.arange(300_000, dtype=np.int32), "b": np.arange(6, dtype=np.float32)}
NEW = {"c": np.arange(3, dtype=np.int8)}

windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows locks open files")


@pytest.fixture
def path(tmp_path):
    ptfmt.save(STATE, tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.fixture
def pauses(monkeypatch):
    noted = []
    monkeypatch.setattr("ptfmt._io.replacing.sleep", noted.append)
    return noted


def assert_holds(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(np.asarray(found[name]), array, strict=True)


def kept_folder(error, path):
    (folder,) = path.parent.glob("*.new")
    assert error.errno == errno.EBUSY and str(folder) in error.strerror
    assert not list(path.parent.glob(".*"))
    return folder


@pytest.mark.parametrize("mmap", [False, True])
def test_the_target_may_be_the_source(path, mmap):
    with ptfmt.open(path, mmap=mmap) as checkpoint, ptfmt.open(path, mmap=mmap) as other:
        assert checkpoint["a"][5] == other["a"][5] == 5
        ptfmt.save({"b": checkpoint["b"]}, path)
        assert_holds(ptfmt.load(path), {"b": STATE["b"]})
        ptfmt.save({"a": checkpoint["a"]}, path)
        assert_holds(ptfmt.load(path), {"a": STATE["a"]})
        assert_holds(checkpoint, STATE)
        checkpoint.close()
        assert_holds(other, STATE)
    assert os.listdir(path.parent) == [path.name]


def test_a_writer_may_replace_its_source(path):
    with ptfmt.open(path) as checkpoint, ptfmt.Writer(path) as writer:
        writer["b"] = checkpoint["b"]
    assert_holds(ptfmt.load(path), {"b": STATE["b"]})


def test_convert_and_repack_in_place(path, cli):
    ptfmt.convert(path, path, include="a", overwrite=True)
    cli("repack", path, path, "--force")
    assert_holds(ptfmt.load(path), {"a": STATE["a"]})
    assert os.listdir(path.parent) == [path.name]


def test_a_skeleton_is_made_anew_while_it_is_open(tmp_path):
    path, blank = tmp_path / "model.pt", {"c": ptfmt.empty(3, "int8")}
    ptfmt.save(blank, path, skip_data=True)
    with ptfmt.open(path, "r+") as stale:
        ptfmt.save(STATE, path)
        with pytest.raises(ptfmt.CorruptError, match="replaced"):
            stale["c"] = NEW["c"]
            stale.flush()
    assert_holds(ptfmt.load(path), STATE)


def test_shards_replace_the_set_that_they_come_from(tmp_path):
    target = tmp_path / "model.safetensors"
    files = ptfmt.convert(STATE, target, max_shard_size=100).files
    again = ptfmt.convert(files[-1], target, max_shard_size=100, dtype="float16", overwrite=True)
    assert again.files == files
    assert_holds(ptfmt.load(files[-1]), {**STATE, "b": STATE["b"].astype(np.float16)})
    assert sorted(map(str, tmp_path.iterdir())) == sorted(files)


@processes
def test_a_worker_converts_in_place(path):
    with ProcessPoolExecutor(1) as pool:
        ptfmt.convert(path, path, include="b", executor=pool, overwrite=True)
    assert_holds(ptfmt.load(path), {"b": STATE["b"]})
    assert os.listdir(path.parent) == [path.name]


@threads
def test_a_thread_reads_on_while_its_file_is_replaced(path):
    failures = []

    def read(tensor, stop):
        try:
            while not stop.is_set():
                assert tensor[1000:1003].tolist() == [1000, 1001, 1002]
        except BaseException as error:
            failures.append(error)

    for _ in range(5):
        ptfmt.save(STATE, path, fsync=False)
        with ptfmt.open(path) as checkpoint:
            stop = threading.Event()
            reader = threading.Thread(target=read, args=(checkpoint["a"], stop))
            reader.start()
            try:
                ptfmt.save(NEW, path, fsync=False)
            finally:
                stop.set()
                reader.join()
    assert not failures


@windows
def test_without_hard_links_the_old_reader_is_told(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Incorrect function")

    monkeypatch.setattr(os, "link", refuse)
    with ptfmt.open(path) as checkpoint:
        ptfmt.save({"b": checkpoint["b"]}, path)
        with pytest.raises(ptfmt.CorruptError, match=r"changed .* open it again"):
            checkpoint["b"].numpy()
    assert_holds(ptfmt.load(path), {"b": STATE["b"]})
    assert os.listdir(path.parent) == [path.name]


@windows
def test_mapped_arrays_in_the_way_are_named_and_both_files_kept(path, pauses):
    arrays = ptfmt.load(path, mmap=True)
    with ptfmt.open(path) as checkpoint:
        with pytest.raises(OSError, match="mmap=True") as caught:
            ptfmt.save(NEW, path)
        assert_holds(checkpoint, STATE)
    assert caught.value.filename == str(path)
    assert_holds(arrays, STATE)
    assert_holds(ptfmt.load(path), STATE)
    assert_holds(ptfmt.load(kept_folder(caught.value, path) / path.name), NEW)


@windows
def test_mapped_arrays_that_were_dropped_are_not_in_the_way(path):
    cycle = [ptfmt.load(path, mmap=True)]
    cycle.append(cycle)
    del cycle
    ptfmt.save(NEW, path)
    assert_holds(ptfmt.load(path), NEW)


@windows
def test_another_program_in_the_way_is_named(path, cli, pauses):
    program = "import sys; file = open(sys.argv[1]); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, path], **pipes) as other:
        other.stdout.readline()
        message = cli("repack", path, path, "--force", status=3).err
    assert "another program" in message and "permissions" not in message and ".tmp" not in message
    assert_holds(ptfmt.load(path), STATE)
    (kept,) = path.parent.glob("*.new/model.pt")
    assert_holds(ptfmt.load(kept), STATE)


@windows
def test_a_brief_hold_is_waited_for(path, monkeypatch):
    with open(path, "rb") as file:
        monkeypatch.setattr("ptfmt._io.replacing.sleep", lambda _: file.close())
        ptfmt.save(NEW, path)
    assert_holds(ptfmt.load(path), NEW)


@windows
@pytest.mark.parametrize("held", range(3))
def test_one_file_in_use_leaves_a_whole_set(held, tmp_path, pauses):
    target = tmp_path / "model.safetensors"
    files = ptfmt.convert(STATE, target, max_shard_size=100).files
    doubled = {name: 2 * array for name, array in STATE.items()}
    with open(files[held], "rb"), pytest.raises(OSError, match="has it open") as caught:
        ptfmt.convert(doubled, target, max_shard_size=100)
    assert caught.value.filename == files[held]
    is_index = files[held] == files[-1]  # which is switched before any shard is replaced
    assert_holds(ptfmt.load(files[-1]), STATE if is_index else doubled)


@windows
def test_a_read_only_shard_leaves_the_whole_set(tmp_path):
    target = tmp_path / "model.safetensors"
    files = ptfmt.convert(STATE, target, max_shard_size=100).files
    doubled = {name: 2 * array for name, array in STATE.items()}
    os.chmod(files[1], 0o444)
    with pytest.raises(PermissionError) as caught:
        ptfmt.convert(doubled, target, max_shard_size=100)
    assert caught.value.filename == files[1]
    assert_holds(ptfmt.load(files[-1]), STATE)
    assert sorted(map(str, tmp_path.iterdir())) == sorted(files)


@windows
def test_sealing_waits_for_a_process_that_is_reading_the_journal(tmp_path, monkeypatch):
    path = tmp_path / "model.pt"
    ptfmt.create({"c": ptfmt.empty(3, "int8")}, path)
    with ptfmt.open(path, "r+") as skeleton:
        skeleton["c"] = NEW["c"]
    with open(next(tmp_path.glob("**/header.json")), "rb") as file:
        monkeypatch.setattr("ptfmt._io.replacing.sleep", lambda _: file.close())
        ptfmt.finalize(path)
    assert os.listdir(tmp_path) == [path.name]


@windows
def test_a_write_in_place_is_noticed(tmp_path):
    (path,) = ptfmt.convert(STATE, tmp_path / "model.safetensors").files
    os.utime(path, (0, 1e9))
    with ptfmt.open(path) as checkpoint:
        with open(path, "r+b") as file:
            file.seek(checkpoint["a"].file_offset + 4000)
            file.write(b"\xff")
        with pytest.raises(ptfmt.CorruptError, match="changed after it was opened"):
            checkpoint["a"][1000]
