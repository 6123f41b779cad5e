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


@pytest.mark.parametrize("name", ["zero1", "zero3"])
def test_zero_gives_what_only_the_models_file_has(name, run):
    folder = run(name)
    with edited(min(folder.glob("*/*model_states.pt"))) as model:
        model["module"]["unlisted"] = WEIGHT
    np.testing.assert_array_equal(ptfmt.load(folder)["unlisted"], WEIGHT)


def test_zero_frozen_parameters_that_were_never_saved(run):
    folder = run("zero3")
    with edited(min(folder.glob("*/*model_states.pt"))) as model:
        del model["frozen_param_shapes"]
    with pytest.raises(ptfmt.CorruptError, match=r"'1\.bias'.*no values.*assume_complete"):
        ptfmt.open(folder)
    assert set(ptfmt.load(folder, assume_complete=True)) == set(EXPECTED["zero3"]) - {"1.bias"}


@pytest.mark.parametrize(
    ("name", "key"), [("zero2", "base_optimizer_state"), ("zero3", "optimizer_state_dict")]
)
def test_zero_ranks_of_two_steps(name, key, run):
    folder = run(name)
    with edited(max(folder.glob("*/*optim_states.pt"))) as state:
        counts = state["optimizer_state_dict"][key]["state"][0]
        counts["step"] = np.asarray(counts["step"].numpy() + 1)
    with pytest.raises(ptfmt.CorruptError, match=r"different steps.*assume_complete"):
        ptfmt.open(folder)
    assert list(ptfmt.load(folder, assume_complete=True)) == list(EXPECTED[name])


def test_the_bf16_optimizer_is_refused_with_advice_that_works(run):
    step = run("zero1") / "global_step1"
    for path in step.glob("*optim_states.pt"):
        with edited(path) as state:
            del state["optimizer_state_dict"]["zero_stage"]
    with pytest.raises(ptfmt.UnsupportedError, match=r"BF16 optimizer.*\*_model_states\.pt"):
        ptfmt.open(step)
    with ptfmt.open(step / "mp_rank_00_model_states.pt") as checkpoint:
        assert {f"module.{name}" for name in EXPECTED["zero1"]} <= set(checkpoint)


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


@pytest.mark.parametrize("name", ["rank_local", "differing"])
def test_values_that_differ_by_rank_are_refused_or_all_kept(name, run, cli):
    folder = run(name)
    found = r"'loader.rng', 'loader.seen', 'loader.at'.*is 10 on rank 0, and 11 on rank 1"
    with pytest.raises(ptfmt.CorruptError, match=f"{found}.*assume_complete=True"):
        ptfmt.load(folder)
    tree = ptfmt.load(folder, assume_complete=True)
    assert (tree["step"], tree["loader"]["at"]) == (7, 10)
    assert (tree["loader"]["rng"].tolist(), tree["loader"]["seen"].tolist()) == ([0] * 3, [0])
    assert not [key for key in tree if key.startswith(("step@", "plain@", "rows@"))]
    for rank in range(4):
        assert tree["loader"][f"at@rank{rank}"] == 10 + rank
        assert tree["loader"][f"rng@rank{rank}"].tolist() == [rank] * 3
        assert tree["loader"][f"seen@rank{rank}"].tolist() == list(range(rank + 1))
    assert digest(ptfmt.tensor(tree["rows"])) == EXPECTED["rank_local"]["rows"]
    assert "--assume-complete" in cli("ls", folder, status=3).err


def save_ranks(folder, values):
    """Each rank has its half of a DTensor, and its own entry of `values`."""
    for rank, (part, value) in enumerate(zip(np.split(WEIGHT, 2), values, strict=True)):
        state = {"w": ptfmt.DTensor(part, WEIGHT.shape, ["shard:0"], (2,), rank), "v": value}
        ptfmt.save(state, folder / f"rank{rank}.pt", allow_globals=["m.W"])


def replica(rank, values):
    return ptfmt.DTensor(np.array(values, "f4"), (2,), ["replicate"], (2,), rank)


INTEGERS, SQUARE = np.ones((2, 2), np.int8), np.ones((2, 2), np.float32)
# Each makes a value of one kind. Only the detail that it is named after depends on `n`.
KINDS_OF_VALUE = {
    "scale": lambda n: ptfmt.QuantizedTensor(INTEGERS, 1.0 + n, 0),
    "zero point": lambda n: ptfmt.QuantizedTensor(INTEGERS, 1.0, n),
    "channel axis": lambda n: ptfmt.QuantizedTensor(INTEGERS, [1.0, 2.0], [0, 0], n),
    "channel scales": lambda n: ptfmt.QuantizedTensor(INTEGERS, [1.0, 2.0 + n], [0, 0], 0),
    "sparse index": lambda n: ptfmt.SparseTensor([[0, 1 + n]], SQUARE[0], (3,)),
    "ragged axis": lambda n: ptfmt.JaggedTensor(SQUARE, [0, 1, 2], ragged_idx=1 + n),
    "nested sizes": lambda n: ptfmt.NestedTensor.from_arrays(np.split(SQUARE.ravel(), [1 + n])),
    "wrapper state": lambda n: ptfmt.WrapperTensor("m.W", (2,), "float32", attrs={"scale": n}),
    "attribute": lambda n: ptfmt.tensor(SQUARE, attrs={"scale": n}),
    "member of a set": lambda n: {"a", n},
}


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("make", KINDS_OF_VALUE.values(), ids=KINDS_OF_VALUE)
def test_values_agree_only_in_every_detail(make, verify, tmp_path):
    save_ranks(tmp_path, [make(0), make(0)])
    assert list(ptfmt.load(tmp_path, verify=verify)) == ["w", "v"]
    save_ranks(tmp_path, [make(0), make(1)])
    with pytest.raises(ptfmt.CorruptError, match="different values under 'v"):
        ptfmt.load(tmp_path, verify=verify)


@pytest.mark.parametrize("verify", [True, False])
def test_replicas_are_compared(verify, tmp_path):
    save_ranks(tmp_path, [replica(0, [1, 2]), replica(1, [1, 2])])
    assert ptfmt.load(tmp_path, verify=verify)["v"].tolist() == [1, 2]
    save_ranks(tmp_path, [replica(0, [1, 2]), replica(1, [1, 3])])
    with pytest.raises(ptfmt.CorruptError, match="different values under 'v'"):
        ptfmt.load(tmp_path, verify=verify)
    tree = ptfmt.load(tmp_path, verify=verify, assume_complete=True)
    assert (tree["v"].tolist(), tree["v@rank1"].tolist()) == ([1, 2], [1, 3])


def test_the_order_of_a_set_or_a_dict_is_no_disagreement(tmp_path):
    save_ranks(tmp_path, [{"a": {0, 8}, "b": 2}, {"b": 2, "a": {8, 0}}])
    assert ptfmt.load(tmp_path)["v"] == {"a": {0, 8}, "b": 2}


def test_a_term_of_a_sum_is_not_the_sum(tmp_path):
    terms = [ptfmt.DTensor(SQUARE, (2, 2), ["partial:sum"], (2,), rank) for rank in range(2)]
    save_ranks(tmp_path, terms)
    with pytest.raises(ptfmt.UnsupportedError, match=r"yet to reduce 'v'.*assume_complete"):
        ptfmt.open(tmp_path)
    with ptfmt.open(tmp_path, assume_complete=True) as checkpoint:
        assert list(checkpoint) == ["w", "v@rank0", "v@rank1"]


def test_sharded_tensors_of_a_group_do_not_vouch_for_the_other_ranks(run):
    folder = run("sharded_tensor")
    for path in folder.iterdir():
        with edited(path) as state:
            for name in ("rows", "blocks"):
                state[name].state[2].global_world_size = 8
    with pytest.raises(ptfmt.CorruptError, match=r"4 were found.*assume_complete"):
        ptfmt.open(folder)
    with ptfmt.open(folder, assume_complete=True) as checkpoint:
        assert digests(checkpoint) == EXPECTED["sharded_tensor"]


def test_stages_and_unreduced_tensors(run):
    with ptfmt.open(run("differing"), assume_complete=True) as checkpoint:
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


@pytest.mark.parametrize("counts", [[6], [3, 3, 3], [6, 5], [100] * 10 + [99]])
def test_safetensors_ranks_may_lack_their_last(counts, tmp_path, cli):
    folder = tmp_path / "run"
    folder.mkdir()
    for rank, count in enumerate(counts):
        write_safetensors_rank(folder, rank, {"w": (rank * counts[0], count)})
    with pytest.raises(ptfmt.CorruptError, match=f"{len(counts)} w\\w+ found.*assume_complete"):
        ptfmt.open(folder)
    assert "--assume-complete" in cli("convert", folder, "w.npz", status=3).err
    assert ptfmt.load(folder, assume_complete=True)["w"].tolist() == list(range(sum(counts)))
    assert len(ptfmt.load(min(folder.iterdir()))["w"]) == counts[0]


def test_a_safetensors_rank_writes_no_file_for_which_it_has_nothing(tmp_path):
    write_safetensors_rank(tmp_path, 0, {"a": (0, 6)}, 1, 2)
    write_safetensors_rank(tmp_path, 1, {"a": (6, 5)}, 1, 2)
    write_safetensors_rank(tmp_path, 0, {"b": (0, 1)}, 2, 2)
    state = ptfmt.load(tmp_path, assume_complete=True)
    assert (state["a"].tolist(), state["b"].tolist()) == (list(range(11)), [0])


def test_safetensors_ranks_of_two_saves(run):
    folder = run("safetensors")
    write_safetensors_rank(folder, 0, {"stale": (0, 6)})
    with pytest.raises(ptfmt.CorruptError, match="different saves"):
        ptfmt.open(folder)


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


@pytest.mark.parametrize("state", [[], TRAINER_STATE])
def test_shards_with_no_index(state, tmp_path):
    shards = {f"model-0000{n}-of-00003.safetensors": {f"w{n}": WEIGHT} for n in (1, 2, 3)}
    save_all(tmp_path, shards | {name: {"state": WEIGHT} for name in state})
    assert list(ptfmt.load(tmp_path)) == ["w1", "w2", "w3"]
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(ptfmt.CorruptError, match="shard 3 is missing"):
        ptfmt.open(tmp_path)
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ptfmt.CorruptError, match="one of 3 shards"):
        ptfmt.open(tmp_path)


@pytest.mark.parametrize("name", ["fold-{}-of-2.pt", "shard-{}.safetensors", "{}_states.pt"])
def test_numbered_files_that_repeat_their_names_are_choices(name, tmp_path):
    save_all(tmp_path, {name.format(n): {"w": WEIGHT} for n in (1, 2)})
    with pytest.raises(ptfmt.NotACheckpointError) as refusal:
        ptfmt.open(tmp_path)
    assert f"'{name.format(1)}', '{name.format(2)}'" in str(refusal.value)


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


@pytest.mark.parametrize("other", ["lora/adapter_model.safetensors", "optimized_model.pt"])
def test_weights_beside_the_ranks_are_not_passed_over(other, run):
    folder = run("dtensor")
    save_all(folder, {other: {"w": WEIGHT}})
    with pytest.raises(ptfmt.NotACheckpointError, match=rf"'{other}', 'rank\*\.pt'"):
        ptfmt.open(folder)


@pytest.mark.parametrize(
    ("name", "tree"),
    [
        ("consolidated.01.pth", {"w": WEIGHT}),
        ("mp_rank_01/model_optim_rng.pt", {"w": WEIGHT}),
        ("mp_rank_00_000/model_optim_rng.pt", {"w": WEIGHT}),
        ("model_world_size_2_rank_0.pt", {"w": WEIGHT}),
        ("mp_rank_00_model_states.pt", {"w": WEIGHT, "mp_world_size": 2}),
        ("model.pt", {"w": ptfmt.DTensor(WEIGHT, (12, 4), ["shard:0"], (2,), 0)}),
    ],
)
def test_one_rank_of_several_opens_only_by_its_own_path(name, tree, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    ptfmt.save(tree, tmp_path / name)
    with pytest.raises(ptfmt.CorruptError, match="missing"):
        ptfmt.open(tmp_path, assume_complete=True)
    assert list(ptfmt.load(tmp_path / name)) == list(tree)
