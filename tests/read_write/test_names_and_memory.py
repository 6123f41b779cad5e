"""What `save`, `Writer` and `create` say of a file's name, and that they let go of the arrays."""

import contextlib
import gc
import io
import weakref
import zipfile

import numpy as np
import pytest

import ptfmt


def with_writer(obj, f):
    with ptfmt.Writer(f) as writer:
        for name, value in obj.items():
            writer[name] = value


@pytest.mark.parametrize("write", [ptfmt.save, with_writer, ptfmt.create])
@pytest.mark.parametrize("name", ["x.npz.pt", "x.pth.tar", "npz"])
def test_only_the_last_extension_can_name_another_format(tmp_path, write, name):
    write({"w": np.ones(2)}, tmp_path / name)
    assert zipfile.is_zipfile(tmp_path / name)


class FullDisk(io.RawIOBase):
    room = 2000

    def write(self, data):
        self.room -= len(data)
        if self.room < 0:
            raise OSError("No space left")
        return len(data)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("write", [ptfmt.save, with_writer, ptfmt.create])
@pytest.mark.parametrize("size", [1000, 2**21])
@pytest.mark.parametrize("fault", [None, "value", "folder", "disk", "source"])
def test_no_array_outlives_the_call(no_collector, tmp_path, write, size, fault):
    arrays = [np.ones(size, np.uint8) for _ in range(4)]
    obj = {"a": arrays[0], "b": [arrays[1][::2], ptfmt.tensor(arrays[2])], "c": (arrays[3],)}
    target = tmp_path / "a.pt"
    if fault == "value":
        obj["c"] += (object(),)
    elif fault == "folder":
        (tmp_path / "file").touch()
        target = tmp_path / "file" / "a.pt"
    elif fault == "disk":
        target = FullDisk()
    elif fault == "source":
        file = io.BytesIO()
        ptfmt.save([np.full(2**21, 7, np.uint8)] * 2, file)
        obj["c"] += (ptfmt.open(file.getvalue().replace(b"\7" * 9, b"\6" * 9, 1)).tree,)
    references = list(map(weakref.ref, arrays))
    with contextlib.suppress(OSError, ptfmt.Error):
        write(obj, target)
        assert fault is None
    del arrays, obj
    assert [reference() is None for reference in references] == [True] * 4
