"""What is particular to each kind of folder."""

import contextlib
import json
import shutil

import numpy as np
import pytest

import ptfmt
from tests.support.archives import unzip

from .conftest import EXPECTED, digest, digests

WEIGHT = np.arange(24, dtype=np.float32).reshape(6, 4)


@contextlib.contextmanager
def edited(path):
    with ptfmt.open(path.read_bytes()) as checkpoint:
        yield checkpoint.tree
        ptfmt.save(checkpoint.tree, path, allow_globals=checkpoint.foreign_globals)


def save_all(folder, trees):
    for name, tree in trees.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        ptfmt.save(tree, folder / "source")
        ptfmt.convert(folder / "source", folder / name)
    (folder / "source").unlink()


def test_zero_opens_at_its_latest_step_or_the_one_named(run):
    folder = run("zero3")
    shutil.copytree(run("zero2") / "global_step1", folder / "global_step2")
    with ptfmt.open(folder, weights_only=True) as checkpoint:
        assert (checkpoint.format, checkpoint.foreign_globals) == ("deepspeed", [])
        assert (checkpoint.details["zero_stage"], checkpoint.details["world_size"]) == (3, 3)
    with ptfmt.open(folder / "global_step2") as checkpoint:
        assert digests(checkpoint) == EXPECTED["zero2"]
    (folder / "latest").write_text("global_step9\n")
    with pytest.raises(ptfmt.CorruptError, match="names the step 'global_step9'"):
        ptfmt.open(folder)
    (folder / "latest").unlink()
    with pytest.raises(ptfmt.NotACheckpointError, match=r"'global_step1', 'global_step2'\. Choose"):
        ptfmt.open(folder)


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_zero_shapes_that_do_not_fit_the_partitions(name, run):
    folder = run(name)
    with edited(min(folder.glob("*/*model_states.pt"))) as model:
        model["param_shapes"][0]["0.weight"] = (9, 8)
    with pytest.raises(ptfmt.CorruptError, match="but the partitions have"):
        ptfmt.open(folder)


def test_zero_ranks_of_two_saves(run):
    folder = run("zero2")
    (other,) = run("zero3").glob("*/*rank_1_*optim*")
    shutil.copy(other, folder / "global_step1")
    with pytest.raises(ptfmt.CorruptError, match="different saves"):
        ptfmt.open(folder)


def test_zero_before_ties_were_recorded(run):
    folder = run("zero2")
    with edited(folder / "global_step1" / "mp_rank_00_model_states.pt") as model:
        del model["shared_params"]
    with ptfmt.open(folder) as checkpoint:
        assert digests(checkpoint) == EXPECTED["zero2"]


def test_zero_says_what_it_leaves_out(run):
    folder = run("zero1")
    with pytest.warns(UserWarning, match=r"also has '1\.bias'"):
        ptfmt.load(folder)


def test_the_bf16_optimizer_is_refused_with_advice_that_works(run):
    step = run("zero1") / "global_step1"
    for path in step.glob("*optim_states.pt"):
        with edited(path) as state:
            del state["optimizer_state_dict"]["zero_stage"]
    with pytest.raises(ptfmt.UnsupportedError, match=r"BF16 optimizer.*\*_model_states\.pt"):
        ptfmt.open(step)
    with ptfmt.open(step / "mp_rank_00_model_states.pt") as checkpoint:
        assert {f"module.{name}" for name in [*EXPECTED["zero1"], "1.bias"]} <= set(checkpoint)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_with_more_than_ten_ranks_and_large_partitions(stage, tmp_path):
    ranks, weight = 11, np.arange(401 * 1001, dtype=np.float32).reshape(401, 1001)
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    flat = np.pad(weight.ravel(), (0, -weight.size % ranks))
    for rank, partition in enumerate(np.split(flat, ranks)):
        state = {"zero_stage": stage, "partition_count": ranks, key: [partition.copy()]}
        path = tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        ptfmt.save({"optimizer_state_dict": state}, path)
    model = {"buffer_names": [], "param_shapes": [{"w": weight.shape}]}
    ptfmt.save(model, tmp_path / "mp_rank_00_model_states.pt")
    np.testing.assert_array_equal(ptfmt.load(tmp_path)["w"], weight)


def test_a_structure_keeps_its_other_values_but_no_mesh(run):
    tree = ptfmt.load(run("dtensor"))
    assert (list(tree), tree["step"], tree["mesh"]) == (["model", "mesh", "step"], 7, None)


@pytest.mark.parametrize(("name", "default"), [("rank_local", 3), ("differing", 0)])
def test_values_that_differ_by_rank_are_all_kept(name, default, run, cli):
    folder = run(name)
    with pytest.warns(UserWarning, match="the ranks") as caught:
        tree = ptfmt.load(folder)
    assert "'loader.rng', 'loader.seen', 'loader.at'" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert (tree["step"], tree["loader"]["at"]) == (7, 10 + default)
    assert not [key for key in tree if key.startswith(("step@", "plain@", "rows@"))]
    for rank in range(4):
        assert tree["loader"][f"at@rank{rank}"] == 10 + rank
        assert tree["loader"][f"rng@rank{rank}"].tolist() == [rank] * 3
        assert tree["loader"][f"seen@rank{rank}"].tolist() == list(range(rank + 1))
    assert digest(ptfmt.tensor(tree["rows"])) == EXPECTED["rank_local"]["rows"]
    assert "different values" in cli("ls", folder).err


@pytest.mark.filterwarnings("ignore:.*the ranks hold")
def test_stages_and_unreduced_tensors(run):
    with pytest.warns(UserWarning, match="yet to reduce 'sum'"):
        checkpoint = ptfmt.open(run("differing"))
    with checkpoint:
        assert "sum" not in checkpoint
        assert [checkpoint[f"sum@rank{rank}"][0] for rank in range(4)] == [0, 1, 2, 3]
        assert checkpoint["stage@rank0"].numpy().tolist() == [0, 0, 1, 1]
        assert checkpoint["stage@rank2"].numpy().tolist() == [2, 2, 3, 3]
        for name in ("layer0", "layer1"):
            assert digest(checkpoint[name]) == EXPECTED["rank_local"]["submesh"]


def test_a_rank_is_known_by_its_contents(run):
    folder = run("dtensor")
    (folder / "rank0.pt").rename(folder / "rank7.pt")
    with ptfmt.open(folder) as checkpoint:
        assert digests(checkpoint) == EXPECTED["dtensor"]
    shutil.copy(folder / "rank1.pt", folder / "rank0.pt")
    with pytest.raises(ptfmt.CorruptError, match="both saved by rank 1"):
        ptfmt.open(folder)


def test_a_folder_for_each_rank(tmp_path):
    for rank, part in enumerate(np.split(WEIGHT, 2)):
        (tmp_path / f"rank_{rank}").mkdir()
        state = {"w": ptfmt.DTensor(part, WEIGHT.shape, ["shard:0"], (2,), rank)}
        ptfmt.save(state, tmp_path / f"rank_{rank}" / "model.pt")
    np.testing.assert_array_equal(ptfmt.load(tmp_path)["w"], WEIGHT)


@pytest.mark.parametrize(("offset", "message"), [(2, "overlap"), (9, "outside")])
def test_a_shard_out_of_place(offset, message, run):
    folder = run("sharded_tensor")
    with edited(folder / "model-0.pt") as state:
        state["rows"].state[0][0].metadata.shard_offsets = [offset, 0]
    with pytest.raises(ptfmt.CorruptError, match=f"tensor 'rows'.*{message}"):
        ptfmt.open(folder)


def test_a_sharded_tensor_that_is_all_in_one_file(run, cli):
    path = run("sharded_tensor") / "model-2.pt"
    with edited(path) as state:
        shard = state["rows"].state[0][0]
        shard.tensor = np.ones((11, 3), np.float32)
        shard.metadata.shard_sizes = [11, 3]
    assert ptfmt.load(path)["rows"].tolist() == [[1] * 3] * 11

    saved = path.read_bytes()
    with edited(path):
        pass
    assert path.read_bytes() == saved
    cli("repack", path, "kept.pt", "--allow-global", "*")
    with ptfmt.open("kept.pt") as checkpoint:
        assert checkpoint.tree["rows"].subclass.endswith(".ShardedTensor")
        assert checkpoint["rows"].numpy().tolist() == [[1] * 3] * 11
    cli("convert", path, "rows.npz", "--include", "rows")
    assert np.load("rows.npz")["rows"].tolist() == [[1] * 3] * 11


def write_safetensors_rank(folder, rank, tensors, part=1, parts=1):
    """`tensors` has the first row and the number of rows of each piece."""
    header, data = {}, b""
    for name, (start, count) in tensors.items():
        piece = np.arange(start, start + count, dtype="<f4").tobytes()
        span = [len(data), len(data) + len(piece)]
        header[name] = {"dtype": "F32", "shape": [count], "data_offsets": span}
        data += piece
    offsets = {name: {"saved_offsets": [start]} for name, (start, _) in tensors.items()}
    text = json.dumps(header | {"__metadata__": {"DCP_SHARDING_INFO": json.dumps(offsets)}})
    name = f"shard-{rank + 1:05}-model-{part:05}-of-{parts:05}.safetensors"
    (folder / name).write_bytes(len(text).to_bytes(8, "little") + text.encode() + data)


@pytest.mark.parametrize("read", [ptfmt.load, ptfmt.verify, lambda f: ptfmt.open(f).close()])
@pytest.mark.parametrize("counts", [[6], [3, 3, 3], [2, 2, 1]])
def test_safetensors_ranks_that_may_lack_their_last_warn(counts, read, tmp_path):
    for rank, count in enumerate(counts):
        write_safetensors_rank(tmp_path, rank, {"w": (rank * counts[0], count)})
    with pytest.warns(UserWarning, match=f"{len(counts)} w\\w+ found here"):
        read(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("counts", [[6, 5], [4, 4, 3], [100] * 10 + [99]])
def test_safetensors_ranks_whose_cuts_show_their_number(counts, tmp_path):
    for rank, count in enumerate(counts):
        write_safetensors_rank(tmp_path, rank, {"w": (rank * counts[0], count)})
    assert ptfmt.load(tmp_path)["w"].tolist() == list(range(sum(counts)))


def test_a_last_safetensors_rank_that_lacks_one_of_its_files(tmp_path):
    write_safetensors_rank(tmp_path, 0, {"a": (0, 6)}, 1, 2)
    write_safetensors_rank(tmp_path, 1, {"a": (6, 5)}, 1, 2)
    write_safetensors_rank(tmp_path, 0, {"b": (0, 6)}, 2, 2)
    with pytest.warns(UserWarning, match="no 'shard-00002-model-00002-of-00002.safetensors'"):
        ptfmt.load(tmp_path)


@pytest.mark.parametrize("step", [3, 4])
def test_a_last_safetensors_rank_whose_file_the_cuts_call_for(step, tmp_path):
    """Four ranks cut 9 rows as 3, 3, 3 and 0, but leave the last some of any more."""
    for rank in range(4):
        write_safetensors_rank(tmp_path, rank, {"a": (5 * rank, 5)}, 1, 2)
    for rank in range(3):
        write_safetensors_rank(tmp_path, rank, {"b": (step * rank, step)}, 2, 2)
    if step == 3:
        with pytest.warns(UserWarning, match="lack their last parts"):
            assert len(ptfmt.load(tmp_path)["b"]) == 9
    else:
        with pytest.raises(ptfmt.CorruptError, match=r"'b'.*rank 3 is missing model file 2"):
            ptfmt.open(tmp_path)


def test_safetensors_ranks_of_two_saves(run):
    folder = run("safetensors")
    write_safetensors_rank(folder, 0, {"stale": (0, 6)})
    with pytest.raises(ptfmt.CorruptError, match="different saves"):
        ptfmt.open(folder)


def test_safetensors_ranks_say_that_their_number_is_not_recorded(run, cli):
    result = cli("ls", run("safetensors"))
    assert "4 were found here" in result.out + result.err


@pytest.mark.parametrize(
    "pattern",
    [
        "iter_0000010/mp_rank_0{}/model_optim_rng.pt",
        "mp_rank_0{0}_00{0}/model_optim_rng.pt",
        "mp_rank_0{}_model_states.pt",
        "zero_pp_rank_0_mp_rank_0{}_model_states.pt",
        "consolidated.0{}.pth",
        "rank{}.pt",
    ],
)
def test_ranks_that_do_not_record_their_cuts(pattern, tmp_path):
    save_all(tmp_path, {pattern.format(rank): {"w": WEIGHT} for rank in range(2)})
    with pytest.raises(ptfmt.NotACheckpointError, match=r"lazy\.concatenate.*editing\.md"):
        ptfmt.open(tmp_path)


@pytest.mark.parametrize("name", ["lora_rank_8.pt", "mp_rank_00/model_optim_rng.pt", "epoch3.pt"])
def test_one_whole_file_opens_whatever_its_name(name, tmp_path):
    save_all(tmp_path, {name: {"w": WEIGHT}})
    with ptfmt.open(tmp_path) as checkpoint:
        assert (checkpoint.format, list(checkpoint)) == ("zip", ["w"])


def test_epochs_are_not_ranks(run, tmp_path):
    folder = tmp_path / "epochs"
    data = (run("dtensor") / "rank0.pt").read_bytes()
    for contents in (data, b"not a checkpoint"):
        unzip({"epoch1.pt": contents, "epoch2.pt": contents}, folder)
        with pytest.raises(ptfmt.NotACheckpointError, match="holds 2 checkpoints"):
            ptfmt.open(folder)


TRAINER_STATE = ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin"]


@pytest.mark.parametrize("below", ["", "checkpoint-5/"])
@pytest.mark.parametrize(
    "model", ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors"]
)
def test_a_trainer_folder_is_its_model(model, below, run, tmp_path):
    trees = {name: {"state": WEIGHT} for name in [*TRAINER_STATE, f"checkpoint-1/{model}"]}
    save_all(run("zero3", "out/" + below), trees | {model: {"w": WEIGHT}})
    assert list(ptfmt.load(tmp_path / "out")) == ["w"]


def test_a_trainer_folder_whose_model_is_only_in_its_ranks(run):
    folder = run("zero3")
    save_all(folder, {name: {"state": WEIGHT} for name in TRAINER_STATE})
    with ptfmt.open(folder) as checkpoint:
        assert digests(checkpoint) == EXPECTED["zero3"]


def test_a_trainer_folder_of_shards_with_no_index(tmp_path):
    shards = {f"model-0000{n}-of-00003.safetensors": {f"w{n}": WEIGHT} for n in (1, 2, 3)}
    save_all(tmp_path, shards | {name: {"state": WEIGHT} for name in TRAINER_STATE})
    assert list(ptfmt.load(tmp_path)) == ["w1", "w2", "w3"]
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(ptfmt.CorruptError, match="shard 3 is missing"):
        ptfmt.open(tmp_path)


def test_a_trainer_folder_without_its_model_is_not_its_optimizer(tmp_path):
    save_all(tmp_path, {name: {"state": WEIGHT} for name in ["optimizer.pt", "training_args.bin"]})
    with pytest.raises(ptfmt.NotACheckpointError, match="holds 2 checkpoints"):
        ptfmt.open(tmp_path)


def test_an_optimizers_ranks_are_not_taken_for_the_model_beside_them(run):
    folder = run("dtensor")
    for path in list(folder.iterdir()):
        path.rename(folder / f"optim_{path.name}")
    save_all(folder, {"model.pt": {"w": WEIGHT}})
    with pytest.raises(ptfmt.NotACheckpointError, match=r"'model\.pt'.*Choose"):
        ptfmt.open(folder)


def test_weights_beside_the_ranks_are_not_passed_over_in_silence(run):
    folder = run("dtensor")
    save_all(folder, {"lora/adapter_model.safetensors": {"w": WEIGHT}})
    with pytest.warns(UserWarning, match="not read: 'lora/adapter_model"):
        ptfmt.load(folder)


@pytest.mark.parametrize(
    "name", ["consolidated.01.pth", "mp_rank_01/model_optim_rng.pt", "model_world_size_2_rank_0.pt"]
)
def test_a_folder_with_one_rank_of_several_warns(name, tmp_path):
    save_all(tmp_path, {name: {"w": WEIGHT}})
    with pytest.warns(UserWarning, match="one rank of several"):
        ptfmt.load(tmp_path)
