"""A `CheckpointableTensor` is a shard: any tensor whose attributes say where it belongs."""

import pytest

import ptfmt
from tests.support.saving import torch_saved

pytestmark = pytest.mark.torch


@pytest.fixture
def whole(torch):
    return torch.arange(1.0, 13).reshape(4, 3)


def shard(torch, whole, *rows):
    """A buffer that holds these rows, each after a row of padding."""
    buffer = torch.full((2 * len(rows), 3), -1.0)
    buffer[1::2] = whole[list(rows)]
    buffer.global_shape = whole.shape
    buffer.global_offsets = tuple((row, 0) for row in rows)
    buffer.local_offsets = tuple((2 * number + 1, 0) for number in range(len(rows)))
    buffer.local_sizes = ((1, 3),) * len(rows)
    return buffer


def test_a_skeleton_reserves_the_whole_and_each_rank_fills_its_part(torch, whole, tmp_path):
    path = tmp_path / "archive.pt"
    first, second = shard(torch, whole, 3, 0), shard(torch, whole, 1, 2)
    assert first.shape == whole.shape  # So the buffer could pass for the whole.
    ptfmt.create({"w": shard(torch, whole, 0)}, path)
    for part, missing in (first, ["w"]), (second, []):
        with ptfmt.open(path, "r+") as ck:
            ck["w"] = part
            assert ck.missing() == missing
    ptfmt.finalize(path)
    assert path.read_bytes() == torch_saved(torch, {"w": whole})


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("global_shape", (5, 3), "shape"),
        ("global_offsets", ((4, 0),), r"at \(4, 0\) is not inside \(4, 3\)"),
        ("local_offsets", ((2, 0),), r"at \(2, 0\) is not inside \(2, 3\)"),
        ("local_sizes", (), "do not pair up"),
    ],
)
def test_a_shard_that_does_not_fit_fills_nothing(torch, whole, tmp_path, field, value, message):
    part = shard(torch, whole, 0)
    setattr(part, field, value)
    ptfmt.create({"w": whole.to("meta")}, tmp_path / "a.pt")
    with ptfmt.open(tmp_path / "a.pt", "r+") as ck, pytest.raises(ptfmt.Error, match=message):
        ck["w"] = part


@pytest.mark.parametrize(
    ("write", "name"), [(ptfmt.save, "a.pt"), (ptfmt.convert, "a.safetensors")]
)
def test_a_shard_is_not_written_as_the_whole(torch, whole, tmp_path, write, name):
    part = shard(torch, whole, 0)
    with pytest.raises(ptfmt.UnsupportedError, match=r"only a shard; pass its \.detach\(\)"):
        write({"w": part}, tmp_path / name)
    write({"w": part.detach()}, tmp_path / name)
    assert ptfmt.load(tmp_path / name)["w"].tolist() == part.tolist()


def test_the_files_of_ranks_join(torch, whole, cli, tmp_path):
    torch.save({"w": shard(torch, whole, 3, 0), "step": 7}, "world_size_2_rank_0.pt")
    with pytest.raises(ptfmt.CorruptError, match="rank 1"):
        ptfmt.load(tmp_path)
    assert "one part of a checkpoint" in cli("ls", "world_size_2_rank_0.pt").err

    torch.save({"w": shard(torch, whole, 1, 2), "step": 7}, "world_size_2_rank_1.pt")
    joined = ptfmt.load(tmp_path)
    assert (joined["w"].tolist(), joined["step"]) == (whole.tolist(), 7)
