"""Sharded models."""

import argparse
import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import ptfmt
from tests.support.archives import put, unzip
from tests.support.arrays import random_array, same_bits
from tests.support.damage import flipped
from tests.support.marks import symlinks
from tests.support.model import ARRAYS, CLEAN, check, sharded
from tests.support.safetensors_files import as_safetensors
from tests.support.saving import saved

INDEX = "model.safetensors.index.json"
FIRST, SECOND, THIRD = (f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5000\n"


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_by_index_or_by_folder(suffix, tmp_path):
    company = {"config.json": b"{}", "training_args.bin": CLEAN, "original/model.pth": CLEAN}
    unzip({**sharded(suffix), **company}, tmp_path)
    check(tmp_path / f"model{suffix}.index.json")
    check(tmp_path)
    with ptfmt.open(tmp_path) as ck:
        assert (ck.format, ck.details["metadata"]) == ("sharded", {"total_size": 1})
        assert ck.details["weight_map"]["codes"] == f"model-00002-of-00003{suffix}"
        assert ck.tree["codes"] is ck["codes"]
        assert ck.missing() == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_saved_on_windows(encoding, tmp_path):
    files = sharded()
    files[INDEX] = ("\r\n" + files[INDEX].decode().replace("\n", "\r\n")).encode(encoding)
    check(unzip(files, tmp_path) / INDEX)
    check(tmp_path)


@symlinks
def test_a_cache_of_links(tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, (name, data) in enumerate(sharded().items()):
        put(tmp_path / "blobs", data, str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    check(snapshot / INDEX)
    check(snapshot)


@symlinks
def test_an_index_reached_through_a_link_and_its_parent(tmp_path):
    model = unzip(sharded(), tmp_path / "model")
    (model / "inner").mkdir()
    (tmp_path / "link").symlink_to(model / "inner")
    through = tmp_path / "link" / ".."
    if (through / INDEX).exists():  # Windows drops "link/.." without following it.
        check(through / INDEX)
        check(through)
    else:
        assert os.name == "nt"


def test_shards_are_opened_on_demand(tmp_path):
    with ptfmt.open(unzip({**sharded(), THIRD: POINTER}, tmp_path)) as ck:
        assert (list(ck), len(ck), "Layer.steps" in ck) == (list(ARRAYS), 5, True)
        assert same_bits(ck["codes"].numpy(), ARRAYS["codes"])
        with pytest.raises(ptfmt.NotACheckpointError, match=f"{THIRD}: .*git-lfs pointer"):
            ck["Layer.steps"]
        with pytest.raises(KeyError):
            ck["absent"]
    with pytest.raises(ValueError, match="closed"):
        ck["embed.weight"]


def test_threads_get_the_same_tensor(tmp_path):
    with ptfmt.open(unzip(sharded(".bin"), tmp_path)) as ck, ThreadPoolExecutor(8) as pool:
        assert len(set(map(id, list(pool.map(ck.__getitem__, ["codes"] * 8))))) == 1


def test_all_missing_shards_are_named_at_once(tmp_path):
    files = sharded(arrays={str(n): ARRAYS["codes"] for n in range(30)}, count=30)
    gone = list(files)[1:26]
    unzip({name: data for name, data in files.items() if name not in gone}, tmp_path)
    for path in (tmp_path, tmp_path / INDEX):
        with pytest.raises(ptfmt.CorruptError, match="25 of its 30 shards are missing") as caught:
            ptfmt.open(path)
        assert [name for name in files if f"'{name}'" in str(caught.value)] == gone


@pytest.mark.parametrize(
    "name", ["../m.pt", "{outside}", "..\\m.pt", "C:m.pt", "m\0.pt", "sub/m.pt", "a::b", "..", ""]
)
def test_a_shard_name_cannot_leave_the_folder(name, tmp_path):
    outside, folder = put(tmp_path, CLEAN, "m.pt"), tmp_path / "model"
    index = json.dumps({"weight_map": {"codes": name.format(outside=outside)}}).encode()
    unzip({INDEX: index, "sub/m.pt": CLEAN}, folder)
    with pytest.raises(ptfmt.CorruptError, match="not a file beside it"):
        ptfmt.load(folder / INDEX)


@pytest.mark.parametrize("make", [os.mkdir, *([os.mkfifo] if hasattr(os, "mkfifo") else [])])
def test_a_shard_must_be_a_regular_file(make, tmp_path):
    (unzip(sharded(), tmp_path) / FIRST).unlink()
    make(tmp_path / FIRST)
    with pytest.raises(ptfmt.CorruptError, match=f"missing: '{FIRST}'"):
        ptfmt.load(tmp_path)


def test_a_shard_that_is_replaced_before_it_is_read(tmp_path):
    with ptfmt.open(unzip(sharded(), tmp_path)) as ck:
        newer = {name: random_array(a.shape, a.dtype.name, 9) for name, a in ARRAYS.items()}
        ptfmt.convert(newer, tmp_path / FIRST)
        assert same_bits(ck["embed.weight"].numpy(), ARRAYS["embed.weight"])


def test_a_whole_shard_that_the_index_does_not_list(tmp_path):
    index = json.loads(sharded()[INDEX])
    index["weight_map"] = {name: f for name, f in index["weight_map"].items() if f != THIRD}
    unzip({**sharded(), INDEX: json.dumps(index).encode()}, tmp_path)
    for path in (tmp_path, tmp_path / INDEX):
        with pytest.raises(ptfmt.CorruptError, match=f"does not list '{THIRD}'.*own path"):
            ptfmt.open(path)
    (tmp_path / THIRD).unlink()  # Publishers strip a model so.
    assert list(ptfmt.load(tmp_path)) == list(index["weight_map"])


def test_index_and_shard_disagree(tmp_path):
    unzip({**sharded(), THIRD: as_safetensors({"stray": ARRAYS["codes"]})}, tmp_path)
    with pytest.raises(ptfmt.CorruptError, match=f"{THIRD}: tensor 'Layer.steps'.*no such"):
        ptfmt.load(tmp_path)


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_a_tensor_that_the_index_does_not_list(suffix, tmp_path):
    files, name = sharded(suffix), f"model{suffix}.index.json"
    index = json.loads(files[name])
    shard = index["weight_map"].pop("codes")
    folder = unzip({**files, name: json.dumps(index).encode()}, tmp_path / "model")
    for read in (ptfmt.load, lambda f: ptfmt.convert(f, tmp_path / "out.pt")):
        with pytest.raises(ptfmt.CorruptError, match=f"{shard}: .*also holds 'codes'.*own path"):
            read(folder)
    (problem,) = ptfmt.verify(folder).problems
    assert "also holds 'codes'" in problem.cause
    assert same_bits(ptfmt.load(folder / shard)["codes"], ARRAYS["codes"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n", "empty"),
        (b'{"weight_map": {}}', "empty"),
        (b"{}", "no weight_map"),
        (POINTER, "git-lfs pointer"),
    ],
)
def test_an_index_that_did_not_arrive_is_not_called_absent(text, message, tmp_path):
    unzip({**sharded(), INDEX: text}, tmp_path)
    with pytest.raises(ptfmt.Error, match=f"{INDEX}: .*{message}"):
        ptfmt.open(tmp_path)


def test_the_index_of_a_model_with_no_tensors(tmp_path):
    text = b'{"metadata": {"total_size": 0}, "weight_map": {}}'
    assert ptfmt.load(put(tmp_path, text, INDEX)) == {}


def test_the_notes_of_macos_beside_an_index(tmp_path):
    files = sharded()
    check(unzip(files | {f"._{name}": b"\0\5\x16\7" for name in files}, tmp_path))


def test_damage_names_the_shard_and_the_tensor(tmp_path):
    files, shard = sharded(".bin"), "model-00002-of-00003.bin"
    unzip({**files, shard: flipped(files[shard], ARRAYS["codes"].tobytes())}, tmp_path)
    with pytest.raises(ptfmt.CorruptError, match=f"{shard}: tensor 'codes'.*CRC"):
        ptfmt.load(tmp_path)


def test_a_shard_that_is_a_skeleton(tmp_path):
    skeleton = saved({"Layer.steps": ARRAYS["Layer.steps"]}, skip_data=True)
    unzip({**sharded(".bin"), "model-00003-of-00003.bin": skeleton}, tmp_path)
    with ptfmt.open(tmp_path) as ck:
        assert ck.missing() == ["Layer.steps"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {"a": "x", "a": "y"}}', "gives 'a' twice"),
        ('{"weight_map": {"a": 1}}', "a file name for each"),
        ('{"weight_map": []}', "a file name for each"),
        ('{"weight_map": {"a": "x', "not valid JSON"),
        ('{"weight_map": ' + "[" * 100_000, "nested too deeply"),
        (f'{{"weight_map": {{"a": "{INDEX}"}}}}', "index of a sharded model"),
    ],
    ids=range(6),
)
def test_bad_indexes(text, message, tmp_path):
    with pytest.raises(ptfmt.Error, match=message):
        ptfmt.load(put(tmp_path, text.encode(), INDEX))


def test_what_an_index_cannot_do(tmp_path):
    with pytest.raises(ptfmt.NotACheckpointError, match="open it by its path"):
        ptfmt.open(sharded()[INDEX])
    with pytest.raises(IsADirectoryError, match="name that the skeleton was made with"):
        ptfmt.open(unzip(sharded(), tmp_path), "r+")
    for field, most in (("shards", 2), ("index_bytes", 99)):
        with pytest.raises(ptfmt.LimitError, match=field):
            ptfmt.open(tmp_path, limits=ptfmt.Limits(**{field: most}))


@pytest.mark.torch
@pytest.mark.needs("huggingface_hub", "safetensors")
@pytest.mark.parametrize("safe", [True, False])
def test_shards_that_hugging_face_wrote(torch, safe, tmp_path):
    from huggingface_hub import save_torch_state_dict

    state = {f"layer.{n}": torch.arange(64.0).reshape(8, 8) + n for n in range(6)}
    save_torch_state_dict(state, tmp_path, max_shard_size=600, safe_serialization=safe)
    assert len(list(tmp_path.iterdir())) == 4
    check(tmp_path, {name: tensor.numpy() for name, tensor in state.items()})


@pytest.mark.parametrize("extra", ["array", "tensor of another shard"])
def test_a_shard_holds_only_what_the_index_lists_for_it(tmp_path, extra):
    ones, sevens = random_array((3,), "float32"), random_array((4,), "float32")
    first = {"a": ptfmt.tensor(ones)}
    if extra == "array":
        first["b2"] = ptfmt.load(pickle.dumps(argparse.Namespace(n=sevens)))
    else:
        first["b"] = sevens
    ptfmt.save(first, tmp_path / "1.pt", allow_globals=["argparse.Namespace"])
    ptfmt.save({"b": ones}, tmp_path / "2.pt")
    index = tmp_path / "m.pt.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "1.pt", "b": "2.pt"}}))
    with pytest.raises(ptfmt.CorruptError, match=r"also holds 'b"):
        ptfmt.load(index)
    assert not ptfmt.verify(index).ok
