"""The everyday edits: device tags, and the metadata of safetensors."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.archives import edit_pickle
from tests.support.arrays import ramp
from tests.support.cases import ROOT
from tests.support.saving import saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FILES = Path(__file__).parent / "reported"
CUDA, LORA = FILES / "cuda_tags.pt", FILES / "lora_meta.safetensors"


def pickle_of(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read(archive.namelist()[0])


def metadata_of(path):
    data = Path(path).read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]


def to_cpu(way, source, cli):
    if way == "open":
        with ptfmt.open(source, map_location="cpu") as checkpoint:
            ptfmt.save(checkpoint.tree, "cpu.pt", allow_globals=checkpoint.foreign_globals)
    else:
        cli(way, source, "cpu.pt", "--device", "cpu")
    assert b"cuda" not in pickle_of("cpu.pt")
    return "cpu.pt"


WAYS = ["convert", "repack", "open"]


@pytest.mark.torch
@pytest.mark.parametrize("way", WAYS)
def test_a_gpus_checkpoint_loads_anywhere(way, cli, torch):
    assert b"cuda:0" in pickle_of(CUDA)
    expected = torch.load(CUDA, map_location="cpu")
    torch.testing.assert_close(torch.load(to_cpu(way, CUDA, cli)), expected, rtol=0, atol=0)


@pytest.mark.torch
@pytest.mark.parametrize("way", WAYS)
def test_every_kind_of_tensor_is_moved(way, cli, torch):
    weight, marked = torch.nn.Parameter(torch.arange(6.0)), torch.ones(2)
    marked.scale = torch.ones(1)
    scales, zeros = torch.ones(2).double(), torch.zeros(2).long()
    tree = {
        "weight": weight,
        "view": weight.detach()[2:],
        "by tensor": {weight: torch.ones(6)},
        "marked": marked,
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_channel(torch.eye(2), scales, zeros, 0, torch.qint8),
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "storage": torch.ones(2).untyped_storage(),
        "meta": torch.ones(2, device="meta"),
    }
    file = io.BytesIO()
    torch.save(tree, file)
    on_gpu = edit_pickle(file.getvalue(), lambda p: p.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1"))
    Path("gpu.pt").write_bytes(on_gpu)
    assert b"cuda:1" in pickle_of("gpu.pt")
    loaded = torch.load(to_cpu(way, "gpu.pt", cli))
    assert loaded["view"].data_ptr() == loaded["weight"].data_ptr() + 8
    assert next(iter(loaded["by tensor"])) is loaded["weight"]
    assert (loaded["marked"].scale.item(), loaded["meta"].is_meta) == (1, True)
    assert loaded["quantized"].dequantize().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("way", WAYS)
def test_tensors_whose_device_is_not_in_a_storage(way, cli):
    local = ptfmt.tensor(ramp(2), device="cuda:0")
    tree = {
        "xla": ptfmt.tensor(ramp(2), device="xla:0"),
        "wrapper": ptfmt.WrapperTensor("m.W", 2, "float32", device="cuda:0", attrs={"q": local}),
    }
    ptfmt.save(tree, "gpu.pt", allow_globals=["m.W"])
    if way == "repack":
        cli("repack", "gpu.pt", "cpu.pt", "--device", "cpu", "--allow-global", "m.W")
    else:
        to_cpu(way, "gpu.pt", cli)
    assert not re.search(rb"cuda|xla:", pickle_of("cpu.pt"))


def test_shards_are_retagged_as_they_are_opened(tmp_path):
    ptfmt.convert(CUDA, tmp_path / "m.bin", max_shard_size=8, device="cuda:3")
    for map_location, tag in ((None, "cuda:3"), ("cpu", "cpu")):
        with ptfmt.open(tmp_path, map_location=map_location) as checkpoint:
            assert {tensor.device for tensor in checkpoint.values()} == {tag}


def test_the_callers_tensors_keep_their_tags(tmp_path):
    with ptfmt.open(CUDA) as checkpoint:
        before = saved(checkpoint.tree)
        for source in (checkpoint, {**checkpoint, "array": ramp(2)}):
            ptfmt.convert(source, tmp_path / "m.pt", device="cuda:1", dtype="float16")
            with ptfmt.open(tmp_path / "m.pt") as written:
                assert {tensor.device for tensor in written.values()} == {"cuda:1"}
        assert saved(checkpoint.tree) == before


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("m.pt", {"device": "meta"}, "has no storages"),
        ("m.pt", {"device": "xla:0"}, "has no storages"),
        ("m.pt", {"device": "cuda 0"}, "not a device"),
        ("m.npz", {"device": "cuda:0"}, "only a .pt"),
        ("m.pt", {"metadata": {"a": "b"}}, "only safetensors"),
        ("m.safetensors", {"metadata": {"epoch": 3}}, "only text, not 'epoch': 3"),
        ("m.safetensors", {"metadata": {"a": "\ud800"}}, "only text"),
        ("m.safetensors", {"metadata": "a=b"}, "takes a dict"),
        ("m.safetensors", {"metadata": {"b": "x"}, "drop_tied": True}, "needs 'b'"),
    ],
)
def test_what_the_target_has_no_place_for(target, options, message, tmp_path):
    with pytest.raises(ptfmt.UnsupportedError, match=message):
        ptfmt.convert(dict.fromkeys("ab", ramp(2)), tmp_path / target, **options)
    assert not list(tmp_path.iterdir())


def test_metadata_is_set_over_the_sources(cli):
    first, *_ = given = metadata_of(LORA)
    cli("convert", LORA, "a.safetensors", "--metadata", "title=é=1", "--metadata", f"{first}=")
    assert metadata_of("a.safetensors") == {"format": "pt", **given, "title": "é=1", first: ""}
    refusal = cli("convert", LORA, "b.safetensors", "--metadata", "title", status=2)
    assert "KEY=VALUE" in refusal.err


def test_every_shard_has_the_metadata(tmp_path):
    tree = {"a": ramp(2), "b": ramp(2)}
    done = ptfmt.convert(tree, tmp_path / "m.safetensors", max_shard_size=8, metadata={"k": "v"})
    assert [metadata_of(shard) for shard in done.files[:-1]] == [{"format": "pt", "k": "v"}] * 2


def test_the_manuals_edit_keeps_the_metadata(tmp_path, monkeypatch):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/conversion.md").read_text("utf-8"), re.S
    )
    (block,) = (block for block in blocks if "lazy.transpose" in block)
    monkeypatch.chdir(tmp_path)
    given, weight = metadata_of(LORA), ramp(2, 3)
    ptfmt.convert({"embed.weight": weight}, "small.safetensors", metadata=given)
    exec(block, {"ptfmt": ptfmt})
    assert metadata_of("edited.safetensors").items() > given.items()
    assert np.array_equal(ptfmt.load("edited.safetensors")["embed.weight"], weight.T)


def test_a_step_count_outlasts_rounding(cli):
    cli("convert", FILES / "train.pt", "a.safetensors", "--dtype", "bfloat16")
    steps = [array for name, array in ptfmt.load("a.safetensors").items() if name.endswith(".step")]
    assert set(map(float, steps)) == {1001}


def header_metadata(path):
    data = Path(path).read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]


@pytest.mark.parametrize("has_index", [True, False])
def test_the_metadata_of_shards_is_kept_or_reported(cli, has_index):
    tied = ramp(8)
    tree = {"m.e": tied, "m.h": tied, "m.w": ramp(8, start=9)}
    options = {"metadata": {"title": "x"}, "drop_tied": True}
    ptfmt.convert(tree, "whole.safetensors", **options)
    ptfmt.convert(tree, "set/m.safetensors", max_shard_size=32, **options)
    if not has_index:
        Path("set/m.safetensors.index.json").unlink()
    assert ptfmt.diff("whole.safetensors", "set", values=True).same
    ptfmt.convert("set", "o.safetensors", strip_prefix="m.")
    assert header_metadata("o.safetensors") == {"format": "pt", "title": "x", "h": "e"}
    assert "__metadata__.title" in cli("repack", "set", "o.pt").err
    assert "__metadata__.title" in cli("skeleton", "--like", "set", "s.pt").err


def test_metadata_on_which_shards_disagree_is_reported(cli):
    for number, name in (1, "a"), (2, "b"):
        shard = f"set/m-0000{number}-of-00002.safetensors"
        ptfmt.convert({name: ramp(2)}, shard, metadata={"part": name, "title": "x"})
    assert "__metadata__.part" in cli("convert", "set", "o.safetensors").err
    assert header_metadata("o.safetensors") == {"format": "pt", "title": "x"}


@pytest.mark.torch
def test_a_nested_tensor_is_not_tagged_as_if_its_sizes_were_on_a_gpu(cli, torch):
    torch.save({"n": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])}, "n.pt")
    for words in ("repack", "n.pt"), ("convert", "n.pt"), ("skeleton", "--like", "n.pt"):
        assert "leave out --device" in cli(*words, "o.pt", "--device", "cuda:0", status=2).err
        cli(*words, f"{words[0]}.pt", "--device", "cpu")
