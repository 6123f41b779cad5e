"""Maps that are many or huge, mounts that lack calls, and macOS's way to sync."""

import errno
import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.faults import DATA, OLD, SEALED, intercepted
from tests.support.marks import sparse_files, wide_addresses

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def is_mapped(path):
    return str(path.resolve()) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("count", [4, 300_000])
def test_a_map_keeps_no_descriptor_and_ends_with_its_arrays(count, tmp_path):
    path = tmp_path / "model.pt"
    ptfmt.save(np.arange(count), path)
    before = len(os.listdir("/proc/self/fd"))
    arrays = [ptfmt.load(path, mmap=True) for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) <= before and is_mapped(path)
    arrays[0][:] = 0
    assert np.array_equal(arrays[1], np.arange(count)) and ptfmt.load(path)[3] == 3
    del arrays
    assert not is_mapped(path)


@sparse_files
@wide_addresses
def test_a_file_larger_than_memory_is_mapped(tmp_path):
    size = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    path = tmp_path / "holes.safetensors"
    path.write_bytes((248).to_bytes(8, "little") + header.encode().ljust(248))
    os.truncate(path, 256 + size)
    with ptfmt.open(path, mmap=True) as checkpoint:
        assert checkpoint["w"][-3:].tolist() == [0, 0, 0]
        assert is_mapped(path)
    path.unlink()


@pytest.mark.parametrize(
    ("call", "number"),
    [("pwrite", errno.EINVAL), ("replace", errno.ENOSYS), ("replace", errno.EPERM)],
)
def test_a_mount_that_lacks_a_call_is_named_with_the_way_round(call, number, tmp_path):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    path = tmp_path / "model.pt"
    path.write_bytes(OLD)
    with intercepted(refuse, [call]), pytest.raises(OSError, match=r"open\(path, 'wb'\)") as caught:
        ptfmt.save(DATA, path)
    assert (caught.value.errno, caught.value.filename) == (number, str(path))
    assert path.read_bytes() == OLD and os.listdir(tmp_path) == [path.name]


class InOrderOnly(io.FileIO):
    def seek(self, *_):
        raise OSError(errno.EINVAL, "writes must come in order")

    truncate = seek


def test_a_file_object_is_written_in_order_and_never_renamed(tmp_path):
    def refuse(name, *_):
        raise AssertionError(f"{name} was called")

    with intercepted(refuse, ["pwrite", "replace", "rename"]):
        with io.BufferedWriter(InOrderOnly(tmp_path / "saved.pt", "w")) as file:
            ptfmt.save(DATA, file, name="model")
        file = io.BufferedWriter(InOrderOnly(tmp_path / "written.pt", "w"))
        with file, ptfmt.Writer(file) as writer:
            for name, array in DATA.items():
                writer[name] = array
    assert (tmp_path / "saved.pt").read_bytes() == SEALED
    loaded = ptfmt.load(tmp_path / "written.pt")
    assert all(np.array_equal(loaded[name], DATA[name]) for name in DATA)


@pytest.mark.parametrize("is_offered", [True, False])
def test_macos_syncs_past_the_cache_of_the_drive(is_offered, tmp_path, monkeypatch):
    import fcntl

    calls = []

    def control(descriptor, command):
        calls.append(command)
        if not is_offered:
            raise OSError(errno.ENOTSUP, "not on this file system")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(sys, "platform", "darwin")
    with intercepted(lambda name, *_: calls.append(name), ["fsync"]):
        ptfmt.save(DATA, tmp_path / "model.pt", fsync=True)
    assert calls == 2 * (["full"] if is_offered else ["full", "fsync"])  # The folder is synced too.
