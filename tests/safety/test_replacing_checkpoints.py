"""A name holds the old checkpoint or the new one, whole, as a file or as shards, on any store."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import stat
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ptfmt
from tests.support.faults import CALLS, CHANGES, at_call, full_disk, intercepted, interrupt, kill
from tests.support.file_servers import ftp_server, sftp_server
from tests.support.processes import in_child, status_of

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")
NAME, INDEX = "model.safetensors", "model.safetensors.index.json"
WHOLE, TWO, FOUR = None, 32, 16  # the sizes that give one file, two shards and four
FORMS = [(TWO, TWO), (FOUR, TWO), (WHOLE, TWO), (TWO, WHOLE), (WHOLE, WHOLE)]
FILES = {
    WHOLE: [NAME],
    TWO: [*(f"model-0000{n}-of-00002.safetensors" for n in (1, 2)), INDEX],
    FOUR: [*(f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)), INDEX],
}


@pytest.fixture(autouse=True)
def _quick_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def write(folder, value, size, **options):
    model = {name: np.full(4, value, np.float32) for name in "abcd"}
    options.setdefault("overwrite", True)
    return ptfmt.convert(model, f"{folder}/{NAME}", max_shard_size=size, **options).files


def value_in(path, **options):
    """The one value of a checkpoint, which must be whole."""
    tensors = ptfmt.load(path, **options)
    (value,) = {float(number) for tensor in tensors.values() for number in tensor}
    assert sorted(tensors) == list("abcd")
    return value


def values_in(folder, names=None):
    names = os.listdir(folder) if names is None else names
    return {value_in(f"{folder}/{name}") for name in (NAME, INDEX) if name in names}


def attempts(tmp_path, old):
    write(tmp_path / "old", 1, old)
    for number in itertools.count():
        yield number, shutil.copytree(tmp_path / "old", tmp_path / str(number))


def check_mended(folder, size):
    """Whatever state a failure left, the next write ends it."""
    write(folder, 3, size)
    assert values_in(folder) == {3}


@posix
@pytest.mark.parametrize("fault", [full_disk, interrupt])
@pytest.mark.parametrize(("old", "new"), FORMS)
def test_a_failure_at_every_call(old, new, fault, tmp_path):
    seen = set()
    for number, folder in attempts(tmp_path, old):
        names = [*(CHANGES if fault is interrupt else CALLS), "link"]
        try:
            with at_call(number, fault, names) as calls:
                write(folder, 2, new)
        except (OSError, KeyboardInterrupt):
            found = values_in(folder)
            assert found
            seen |= found
            if found == {1}:
                assert sorted(os.listdir(folder)) == FILES[old]
            check_mended(folder, new)
        else:
            assert sorted(os.listdir(folder)) == FILES[new] and values_in(folder) == {2}
        if len(calls) <= number:
            break
    assert seen == {1, 2}


@posix
@pytest.mark.parametrize(("old", "new"), FORMS)
def test_the_state_between_any_two_calls(old, new, tmp_path):
    """It is what a reader sees meanwhile, and what a kill leaves."""
    write(tmp_path, 1, old)
    states, looking = [], []

    def look(name, real, *args):
        if not looking:
            looking.append(True)
            states.append(values_in(tmp_path))
            if (old is WHOLE) == (new is WHOLE):  # Otherwise both forms lie there for a while.
                assert {value_in(tmp_path)} == states[-1]
            looking.clear()
        return real(*args)

    with intercepted(look, [*CHANGES, "link"]):
        write(tmp_path, 2, new)
    assert all(states) and states[0] == {1} and values_in(tmp_path) == {2}


@posix
@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), FORMS)
def test_a_kill_at_every_call(old, new, tmp_path):
    for number, folder in attempts(tmp_path, old):

        def act(number=number, folder=folder):
            with at_call(number, kill, [*CHANGES, "link"]):
                write(folder, 2, new)

        status = status_of(in_child(act))
        assert status in (0, -signal.SIGKILL) and values_in(folder)
        check_mended(folder, new)
        if status == 0:
            break
    assert number >= 5


@pytest.mark.needs("fsspec")
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(("old", "new"), FORMS)
def test_a_store_that_fails_at_every_request(old, new, after, monkeypatch):
    """With `after`, the request is carried out and only its answer is lost."""
    from fsspec.implementations.memory import MemoryFileSystem

    countdown = [-1]

    def failing(real):
        def request(*args, **keywords):
            countdown[0] -= 1
            is_chosen = countdown[0] == 0
            if after or not is_chosen:
                result = real(*args, **keywords)
            if is_chosen:
                raise OSError(errno.EIO, "no answer")
            return result

        return request

    for name in ("info", "put_file", "cp_file", "rm_file"):
        monkeypatch.setattr(MemoryFileSystem, name, failing(getattr(MemoryFileSystem, name)))
    for number in itertools.count(1):
        folder = f"memory://{uuid.uuid4().hex}"
        write(folder, 1, old)
        countdown[0] = number
        with contextlib.suppress(OSError):
            write(folder, 2, new)
        is_done, countdown[0] = countdown[0] > 0, -1
        names = sorted(map(os.path.basename, MemoryFileSystem().ls(folder, detail=False)))
        found = values_in(folder, names)
        MemoryFileSystem().rm(folder, recursive=True)
        assert found
        if is_done:
            break
    assert names == FILES[new] and found == {2} and number > 5


@pytest.mark.needs("fsspec")
@pytest.mark.parametrize(
    "server",
    [
        pytest.param(ftp_server, marks=pytest.mark.needs("pyftpdlib")),
        pytest.param(sftp_server, marks=pytest.mark.needs("paramiko")),
    ],
)
def test_servers_that_cannot_copy(server, tmp_path):
    (tmp_path / "run").mkdir()
    with server(tmp_path) as (root, options):
        for value, size in enumerate([FOUR, TWO, TWO, WHOLE, TWO]):
            write(f"{root}/run", value, size, storage_options=options)
            assert sorted(os.listdir(tmp_path / "run")) == FILES[size]
            assert values_in(tmp_path / "run") == {value}


def test_a_disk_with_no_hard_links(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    write(tmp_path, 1, TWO)
    monkeypatch.setattr(os, "link", refuse)
    write(tmp_path, 2, TWO)
    assert sorted(os.listdir(tmp_path)) == FILES[TWO] and values_in(tmp_path) == {2}


@posix
@pytest.mark.parametrize("workers", [False, True])
@pytest.mark.parametrize(("old", "new"), FORMS)
def test_a_private_checkpoint_stays_private(old, new, workers, tmp_path):
    for path in write(tmp_path, 1, old):
        os.chmod(path, 0o640)
    with ThreadPoolExecutor(2) as pool:
        files = write(tmp_path, 2, new, executor=pool if workers else None)
    assert {stat.S_IMODE(os.stat(path).st_mode) for path in files} == {0o640}
    assert sorted(os.listdir(tmp_path)) == FILES[new]


@posix
def test_a_set_of_links_leaves_what_they_lead_to(tmp_path):
    """In a model cache, several versions share files that way."""
    (tmp_path / "links").mkdir()
    for path in write(tmp_path / "blobs", 1, TWO):
        (tmp_path / "links" / os.path.basename(path)).symlink_to(path)
    write(tmp_path / "links", 2, FOUR)
    write(tmp_path / "links", 3, TWO)
    assert values_in(tmp_path / "blobs") == {1} and values_in(tmp_path / "links") == {3}


def test_an_index_cannot_have_other_files_removed(tmp_path):
    folder = tmp_path / "run"
    write(folder, 1, FOUR)
    names = [
        "../model-00001-of-00009.safetensors",
        str(tmp_path / "model-00002-of-00009.safetensors"),
        "config.json",
        "finetuned.safetensors",
        "other-00001-of-00002.safetensors",
    ]
    bystanders = [folder / name for name in (*names, "model-00003-of-00009.safetensors")]
    for path in bystanders:
        path.write_bytes(b"mine")
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= {name: name for name in names} | {"odd": [1]}
    (folder / INDEX).write_text(json.dumps(index))
    write(folder, 2, TWO)
    assert all(path.read_bytes() == b"mine" for path in bystanders)
    assert not list(folder.glob("*-of-00004*")) and values_in(folder) == {2}


@pytest.mark.parametrize("text", [b"", b"[]", b'{"weight_map": 1}', b"\xff", b"[" * 10**5], ids=len)
def test_a_ruined_index_is_replaced(text, tmp_path):
    write(tmp_path, 1, TWO)
    (tmp_path / INDEX).write_bytes(text)
    write(tmp_path, 2, TWO, overwrite=None)
    assert sorted(os.listdir(tmp_path)) == FILES[TWO] and values_in(tmp_path) == {2}


@pytest.mark.parametrize(("old", "new"), FORMS)
def test_only_the_same_form_is_replaced_unasked(old, new, tmp_path):
    write(tmp_path, 1, old)
    with pytest.raises(FileExistsError):
        write(tmp_path, 2, new, overwrite=False)
    if (old is WHOLE) == (new is WHOLE):
        write(tmp_path, 2, new, overwrite=None)
        assert values_in(tmp_path) == {2}
    else:
        with pytest.raises(ptfmt.Error, match="overwrite=True"):
            write(tmp_path, 2, new, overwrite=None)
        assert sorted(os.listdir(tmp_path)) == FILES[old] and values_in(tmp_path) == {1}


@posix
def test_a_reader_that_opens_during_a_replacement_never_gets_some_of_each(tmp_path):
    outcomes = set()
    for number, folder in attempts(tmp_path, FOUR):
        calls = []

        def replace(name, real, *args, folder=folder, number=number, calls=calls):
            calls.append(name)
            if len(calls) == number + 1:
                write(folder, 2, FOUR)
            return real(*args)

        try:
            with intercepted(replace, ["stat"]):
                outcomes.add(value_in(folder / INDEX))
        except ptfmt.CorruptError as error:
            assert "was changed after" in error.cause
        if len(calls) <= number:
            break
    assert 1 in outcomes


@pytest.mark.parametrize("size", [WHOLE, TWO])
def test_the_source_is_not_replaced_unasked(size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = write("run", 1, size)
    options = {"max_shard_size": size, "exclude": "a"}
    with open(files[0], "rb") as file, ptfmt.open(files[-1]) as checkpoint:
        tree = {name: ptfmt.lazy.transpose(tensor) for name, tensor in checkpoint.items()}
        for source in ("run", file, checkpoint, tree, files[0], (tmp_path / files[-1]).as_uri()):
            with pytest.raises(ptfmt.Error, match=r"is the source.*overwrite=True"):
                ptfmt.convert(source, f"./run/../run/{NAME}", **options)
    assert values_in("run") == {1}
    ptfmt.convert("run", f"run/{NAME}", overwrite=True, **options)
    assert list(ptfmt.load("run")) == list("bcd")


@pytest.mark.needs("fsspec")
def test_a_source_in_a_store_is_not_replaced_unasked():
    (url,) = write(f"memory://{uuid.uuid4().hex}", 1, WHOLE)
    with pytest.raises(ptfmt.Error, match="is the source"):
        ptfmt.convert(url, url, exclude="a")
    assert value_in(url) == 1


@pytest.mark.parametrize("workers", [False, True])
@pytest.mark.parametrize(("old", "new"), FORMS)
def test_a_refusal_after_the_last_byte_leaves_the_old(old, new, workers, tmp_path):
    write(tmp_path, 1, old)
    model = {name: np.full(8, 1e9 if name == "d" else 2, np.float32) for name in "abcd"}
    with ThreadPoolExecutor(2) as pool, pytest.raises(ptfmt.Error, match="force_dtype"):
        options = {"max_shard_size": new, "executor": pool if workers else None}
        ptfmt.convert(model, tmp_path / NAME, dtype="float16", overwrite=True, **options)
    assert sorted(os.listdir(tmp_path)) == FILES[old] and values_in(tmp_path) == {1}


@pytest.mark.parametrize(
    "ending", ["safetensors", "npz", "npy", "index.json", "pt.gz", "bz2", "xz", "NPZ"]
)
def test_a_pt_does_not_take_the_name_of_another_format(ending, tmp_path):
    path = tmp_path / f"model.{ending}"
    path.write_bytes(b"old")
    attempts = [ptfmt.save, lambda obj, path: ptfmt.Writer(path)]
    for attempt in attempts if ending == "safetensors" else [*attempts, ptfmt.create]:
        with pytest.raises(ptfmt.UnsupportedError, match=r"ptfmt\.convert"):
            attempt({"w": np.ones(2)}, path)
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == [path.name]
