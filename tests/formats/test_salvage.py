"""What can be rescued from files that were saved wrong."""

from pathlib import Path

import ptfmt
from tests.support.arrays import ramp, same
from tests.support.pickles import dense, legacy, storage_id

from .samples import FILES, names


def test_a_freed_storage(cli):
    assert "freed before the save" in cli("ls", FILES / "freed_storage.pt", status=3).err
    result = cli("repack", FILES / "freed_storage.pt", "out.pt", "--salvage", status=1)
    assert "lost" in result.out
    assert "freed" in result.out
    assert names("out.pt") == ["good"]
    assert ptfmt.load("out.pt")["good"].shape == (3,)


def test_a_shrunken_storage_in_a_stream(cli):
    storage = storage_id("0", 3, None)
    tree = {"long": dense(storage, (4,), (1,)), "good": dense(storage, (3,), (1,))}
    Path("a.pt").write_bytes(legacy(tree, {"0": ramp(3)}))
    cli("repack", "a.pt", "out.pt", "--salvage", status=1)
    assert names("out.pt") == ["good"]
    assert same(ptfmt.load("out.pt")["good"], ramp(3))


def test_bytes_after_the_last_tensor(cli):
    path = FILES / "trailing.safetensors"
    assert "--salvage" in cli("ls", path, status=3).err
    cli("repack", path, "out.pt", "--salvage")
    data = path.read_bytes()
    assert ptfmt.load("out.pt")["w"].tobytes() == data[8 + data[0] : -16]
