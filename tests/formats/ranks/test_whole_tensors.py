"""What holds for every kind of folder. The digests come from torch and DeepSpeed."""

import json
import pickle

import numpy as np
import pytest

import ptfmt
from ptfmt._storage.file_stores import SourceStore
from tests.support.archives import zipped

from .conftest import EXPECTED, digest, digests, members

RUNS = [name for name in EXPECTED if name != "rank_local"]


def options(name):
    """HuggingFaceStorageWriter does not record the number of ranks."""
    return {"assume_complete": True} if name == "safetensors" else {}


def flags(name):
    return ["--assume-complete"] * bool(options(name))


@pytest.mark.parametrize("name", RUNS)
def test_names_and_values(name, run):
    with ptfmt.open(run(name), shared=True, **options(name)) as checkpoint:
        assert digests(checkpoint) == EXPECTED[name]
        if name != "safetensors":
            assert list(checkpoint) == list(EXPECTED[name])
        assert digests(pickle.loads(pickle.dumps(dict(checkpoint)))) == EXPECTED[name]
    with ptfmt.open(zipped(members(name)), **options(name)) as checkpoint:
        assert digests(checkpoint) == EXPECTED[name]


@pytest.mark.parametrize("extension", ["pt", "safetensors"])
@pytest.mark.parametrize("name", RUNS)
def test_converting(name, extension, run, cli):
    cli("convert", run(name), f"model.{extension}", *flags(name))
    with ptfmt.open(f"model.{extension}") as checkpoint:
        assert digests(checkpoint) == EXPECTED[name]
    assert not ptfmt.verify(name, **options(name)).problems


@pytest.mark.parametrize("name", RUNS)
def test_slices(name, run):
    with ptfmt.open(run(name), **options(name)) as checkpoint:
        for tensor in checkpoint.values():
            for index in [np.s_[1:], np.s_[::-2], np.s_[..., 1::3]] if tensor.ndim else [...]:
                assert tensor[index].tobytes() == tensor.numpy()[index].tobytes()


@pytest.fixture
def files_read(monkeypatch):
    """The files from which some tensor's data has been read."""
    files = set()
    require = SourceStore.require

    def spy(store, storage, view):
        files.add(store.file.rpartition("/")[2])
        return require(store, storage, view)

    monkeypatch.setattr(SourceStore, "require", spy)
    return files


@pytest.mark.parametrize(
    ("name", "key", "file"),
    [
        ("zero2", "0.weight", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("zero3", "0.weight", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("dtensor", "model.rows", "rank0.pt"),
        ("sharded_tensor", "rows", "model-2.pt"),
        ("safetensors", "rows", "shard-00001-model-00001-of-00002.safetensors"),
    ],
)
def test_only_what_is_touched_is_read(name, key, file, run, files_read):
    with ptfmt.open(run(name), **options(name)) as checkpoint:
        assert not files_read
        checkpoint[key][:2]
    assert files_read - {name} == {file}


@pytest.mark.parametrize("extension", ["pt", "safetensors"])
@pytest.mark.parametrize(
    ("name", "file", "key"),
    [
        ("zero2", "*/*rank_1*optim*", "optimizer_state_dict.single_partition_of_fp32_groups.0"),
        ("zero3", "*/*rank_1*optim*", "optimizer_state_dict.fp32_flat_groups.0"),
        ("zero3", "*/*rank_1*model*", "frozen_param_fragments.1.bias"),
        ("zero3", "*/zero_pp_rank_0_*model*", "module.scale"),
        ("dtensor", "rank1.pt", "model.strided._local_tensor"),
    ],
)
def test_damage_is_never_copied(name, file, key, extension, run, tmp_path):
    folder = run(name)
    (path,) = folder.glob(file)
    with ptfmt.open(path) as rank:
        offset = rank[key].file_offset
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    target = tmp_path / f"model.{extension}"
    with pytest.raises(ptfmt.CorruptError, match=f"{path.name}.*CRC"):
        ptfmt.convert(folder, target)
    assert not target.exists()
    with pytest.raises(ptfmt.CorruptError, match="CRC"):
        ptfmt.load(folder)
    assert ptfmt.verify(folder).problems


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("zero1", "*/*rank_2_*optim*", "rank 2 is missing"),
        ("zero2", "*/*rank_[02]_*optim*", "ranks 0, 2 are missing"),
        ("zero2", "*/*model_states.pt", r"rank 0 is missing its \*_model_states"),
        ("zero3", "*/*rank_[12]_*", "ranks 1, 2 are missing"),
        ("zero3", "*/*optim*", "ranks 0, 1, 2 are missing"),
        ("zero3", "*/*rank_1_*model*", r"rank 1 is missing a \*_model_states"),
        ("dtensor", "rank3.pt", "rank 3 is missing"),
        ("dtensor", "rank[023].pt", "ranks 0, 2, 3 are missing"),
        ("fsdp2", "model*rank_[123].pt", "ranks 1, 2, 3 are missing"),
        ("sharded_tensor", "model-[03].pt", "ranks 0, 3 are missing"),
        ("safetensors", "shard-00002-*", "rank 1 is missing"),
        ("safetensors", "shard-0000[123]-*", "ranks 0, 1, 2 are missing"),
        ("safetensors", "*-00002-of-*", "model file 2 is missing"),
        ("safetensors", "shard-00002-model-00001-*", "leave a gap"),
        ("safetensors", "shard-00002-model-00001-*", "rank 1 is missing model file 1"),
        ("safetensors", "shard-00004-*", "'blocks'.*rank 3 is missing"),
        ("rank_local", "__3*", "rank 3 is missing"),
        ("rank_local", "__[23]*", "ranks 2, 3 are missing"),
        ("rank_local", "__[123]*", "ranks 1, 2, 3 are missing"),
        ("rank_local", "__[12]*", "ranks 1, 2 are missing"),
        ("rank_local", "__3.metadata", "rank 3 is missing"),
        ("rank_local", "__0.metadata", "rank 0's '__0.metadata'"),
    ],
)
@pytest.mark.parametrize("assume_complete", [False, True])
def test_what_is_missing_is_named(name, files, message, assume_complete, run):
    folder = run(name)
    for path in folder.glob(files):
        path.unlink()
    with pytest.raises(ptfmt.CorruptError, match=message):
        ptfmt.open(folder, assume_complete=assume_complete)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("zero2", "*/*model_states.pt"),
        ("zero3", "*/*rank_1*optim*"),
        ("zero3", "*/zero_pp_rank_0_*model*"),
        ("dtensor", "rank1.pt"),
        ("sharded_tensor", "model-0.pt"),
        ("safetensors", "shard-00001-model-00001-*"),
    ],
)
def test_one_file_says_that_it_is_a_part(name, file, run, cli):
    (path,) = run(name).glob(file)
    for command in ("ls", "info"):
        assert f"open the folder '{path.parent}'" in cli(command, path).err
        assert "one part of" not in cli(command, path.parent, *flags(name)).err
    result = cli("convert", path, "part.safetensors", status=3 if name == "dtensor" else 0)
    assert f"open the folder '{path.parent}'" in result.err


@pytest.mark.parametrize("name", ["zero1", "zero3", "fsdp2"])
def test_tied_parameters_stay_tied(name, run):
    state = ptfmt.load(run(name))
    assert np.shares_memory(state["0.weight"], state["4.weight"])


@pytest.mark.corpus
@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", "dtensor", "safetensors"])
def test_the_corpus(name, corpus):
    expected = json.loads((corpus / "ranks" / "expected.json").read_text())[name]
    with ptfmt.open(corpus / "ranks" / name, **options(name)) as checkpoint:
        found = {key: digest(tensor) for key, tensor in checkpoint.items()}
    texts = {
        k: f"{dtype}:{'x'.join(map(str, shape))}:{sha}" for k, (dtype, shape, sha) in found.items()
    }
    assert texts == expected


@pytest.mark.corpus
def test_a_sharded_tensor_of_one_rank_is_that_tensor(corpus, cli):
    cli("convert", corpus / "reported" / "sharded_tensor.pt", "model.safetensors")
    shapes = {name: array.shape for name, array in ptfmt.load("model.safetensors").items()}
    assert shapes == {"emb.weight": (4, 2), "bias": (2,)}
    cli("diff", corpus / "reported" / "sharded_tensor.pt", "model.safetensors")


@pytest.mark.corpus
def test_a_sharded_tensor_saves_back_to_its_own_bytes(corpus, tmp_path):
    path = corpus / "reported" / "sharded_tensor.pt"
    with ptfmt.open(path) as checkpoint:
        assert list(checkpoint) == ["emb.weight", "bias"]
        ptfmt.save(checkpoint.tree, tmp_path / path.name, allow_globals=checkpoint.foreign_globals)
    assert (tmp_path / path.name).read_bytes() == path.read_bytes()
