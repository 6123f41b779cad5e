"""Skeletons in shards and as safetensors are what `convert` writes, and are filled by one name."""

import json
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt._filling import session
from tests.support.arrays import random_array
from tests.support.marks import processes
from tests.support.processes import forks, run_python
from tests.support.skeletons import missing, write_at

from .test_names import files_in

DATA = {
    "bytes": random_array((7,), "uint8"),
    "embed": random_array((12, 10), "float32"),
    "given": np.arange(5),
    "layers": [{"w": random_array((4, 6), "float16"), "none": np.zeros((1, 2), "f4")[:0]}],
    "scalar": np.array(3.5),
}
forms = pytest.mark.parametrize(
    ("name", "size"), [("m.safetensors", None), ("m.safetensors", 200), ("m.bin", 200)]
)


def blank(tree):
    if isinstance(tree, np.ndarray):
        return ptfmt.empty(tree.shape, tree.dtype)
    if isinstance(tree, list):
        return list(map(blank, tree))
    return {key: value if key == "given" else blank(value) for key, value in tree.items()}


def assert_as_converted(path, tree, **options):
    expected = path.parent.with_name("expected") / path.name
    ptfmt.convert(tree, expected, **options)
    assert files_in(path.parent) == files_in(expected.parent)
    assert len(os.listdir(path.parent)) == len(os.listdir(expected.parent))


@forms
def test_a_sealed_set_has_the_bytes_that_convert_writes(tmp_path, monkeypatch, name, size):
    monkeypatch.setattr(session, "_MAX_OPEN_FILES", 2)
    path, reports = tmp_path / "out" / name, []
    layout = ptfmt.create(
        blank(DATA), path, max_shard_size=size, progress=lambda *r: reports.append(r)
    )
    assert reports[-1] == (DATA["given"].nbytes,) * 2
    assert pickle.loads(pickle.dumps(layout)).to_json() == layout.to_json()
    with ptfmt.open(path, "r+") as ck:
        assert ck.missing() == ["bytes", "embed", "layers.0.w", "scalar"]
        assert ck["embed"].file_offset == layout.tensors["embed"].offset
        ck["embed"][:, 4:], ck["bytes"], ck["scalar"] = DATA["embed"][:, 4:], DATA["bytes"], 3.5
        with pytest.raises(ptfmt.UnsupportedError, match="already has its data"):
            ck["given"] = 0
    with pytest.raises(ptfmt.NoDataError, match=r"'embed', 'layers\.0\.w'"):
        ptfmt.finalize(path)
    ptfmt.create(blank(DATA), path, max_shard_size=size, resume=True)
    with ptfmt.open(path, "r+") as ck:
        assert ck["embed"].missing() == [np.s_[0:12, 0:4]]
        pickle.loads(pickle.dumps(ck["embed"]))[:, :4] = DATA["embed"][:, :4]
        ck["layers.0.w"] = DATA["layers"][0]["w"]
    ptfmt.finalize(path)
    assert_as_converted(path, DATA, max_shard_size=size)


@forms
def test_with_nothing_reserved_it_is_a_conversion(tmp_path, name, size):
    ptfmt.create(DATA, path := tmp_path / "out" / name, max_shard_size=size)
    assert_as_converted(path, DATA, max_shard_size=size)


@forms
@pytest.mark.parametrize("sealed", [False, True])
def test_other_given_values_are_not_resumed(tmp_path, name, size, sealed):
    tree = DATA if sealed else blank(DATA)
    ptfmt.create(tree, tmp_path / name, max_shard_size=size)
    ptfmt.create(tree, tmp_path / name, max_shard_size=size, resume=True)
    with pytest.raises(ptfmt.UnsupportedError, match=r"'given'.*does not hold the values"):
        ptfmt.create(
            tree | {"given": np.ones(5, int)}, tmp_path / name, max_shard_size=size, resume=True
        )


@forms
def test_damage_to_what_create_wrote_is_not_sealed(tmp_path, name, size):
    tree = {"w": ptfmt.empty(60, "float32"), "given": DATA["given"]}
    place = ptfmt.create(tree, tmp_path / name, max_shard_size=size).tensors["given"]
    with ptfmt.open(tmp_path / name, "r+") as ck:
        ck["w"] = 1
    write_at(place.path, place.offset, b"\7")
    with pytest.raises(ptfmt.CorruptError, match=r"'given'.*CRC.*create again"):
        ptfmt.finalize(tmp_path / name)


@pytest.mark.parametrize(("name", "drop_tied"), [("m.safetensors", True), ("m.pt", False)])
def test_tied_weights_are_filled_once(tmp_path, name, drop_tied):
    def tree(weight):
        return {"embed": weight, "given": DATA["given"], "head": weight}

    path, options = tmp_path / "out" / name, {"max_shard_size": 200, "drop_tied": drop_tied}
    ptfmt.create(tree(blank(DATA["embed"])), path, **options)
    with ptfmt.open(path, "r+") as ck:
        ck["embed"] = DATA["embed"]
    ptfmt.finalize(path)
    assert_as_converted(path, tree(DATA["embed"]), **options)


def views(*starts):
    storage = ptfmt.Storage.empty(400, "float32")
    return {f"at{at}": ptfmt.Tensor.from_storage(storage, "float32", 50, None, at) for at in starts}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_views_that_share_no_element_are_each_given_space(tmp_path):
    ptfmt.create(views(0, 50), tmp_path / "m.safetensors")
    assert missing(tmp_path / "m.safetensors") == ["at0", "at50"]


SPACE = ptfmt.empty(4, "float32")


@pytest.mark.parametrize(
    ("tree", "name", "options", "words"),
    [
        ({"a": SPACE, "b": SPACE}, "m.safetensors", {}, "'a' and 'b' are tied.*drop_tied=True"),
        (views(0, 49), "m.safetensors", {"drop_tied": True}, "share elements"),
        (views(0, 49), "m.pt", {"max_shard_size": 200}, "share elements"),
        ({"c": ptfmt.empty(2, "complex128")}, "m.safetensors", {}, "cannot hold complex128"),
        ({"m": ptfmt.empty(2, "int8", device="meta")}, "m.safetensors", {}, "with no data"),
        (
            {"q": ptfmt.QuantizedTensor(ptfmt.empty(2, "int8"), 0.5, 1)},
            "m.safetensors",
            {},
            "quant",
        ),
        ({"a": SPACE}, "m.pt", {"drop_tied": True}, "only safetensors"),
        ({"a": SPACE}, "m.safetensors", {"alignment": 4096}, r"only one \.pt"),
        ({"a": SPACE}, "m.npz", {"max_shard_size": 9}, "convert it once it is sealed"),
        ({"a": SPACE}, "m.pt", {"max_shard_size": "big"}, "count of bytes"),
        ("model.pt", "m.safetensors", {}, "expected a tree"),
    ],
)
def test_what_cannot_be_held_is_refused_before_anything_is_written(
    tmp_path, tree, name, options, words
):
    with pytest.raises(ptfmt.UnsupportedError, match=words):
        ptfmt.create(tree, tmp_path / name, **options)
    assert os.listdir(tmp_path) == []


def test_a_plain_value_is_left_out_with_converts_warning(tmp_path):
    with pytest.warns(UserWarning, match="'step'"):
        ptfmt.create({"w": SPACE, "step": 3}, tmp_path / "m.safetensors")


def test_a_shard_that_is_first_asked_for_after_the_seal(tmp_path):
    ptfmt.create(
        {"a": SPACE, "b": blank(DATA["embed"])}, path := tmp_path / "m.pt", max_shard_size=20
    )
    with ptfmt.open(path, "r+") as ck:
        ck["a"], ck["b"] = 1, 2
    with ptfmt.open(path, "r+") as late:
        ptfmt.finalize(path)
        with pytest.raises(ptfmt.CorruptError, match="finalized"):
            late["a"] = 3


def die_at_the_last_block(block, block_id=None):
    if block_id == (2, 1):
        os.kill(os.getpid(), signal.SIGKILL if os.name == "posix" else signal.SIGTERM)
    return block


@processes
@pytest.mark.needs("dask", "distributed")
def test_a_dask_worker_is_killed_and_the_job_resumes(tmp_path):
    import dask
    import dask.array as da
    from distributed import Client, KilledWorker, LocalCluster

    data = {name: random_array((12, 10), "int32", seed) for seed, name in enumerate("abc")}
    arrays = {name: da.from_array(array, chunks=(4, 5)) for name, array in data.items()}
    path = tmp_path / "out" / "model.safetensors"
    ptfmt.create(blank(data), path, max_shard_size=500)
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=1, threads_per_worker=1, silence_logs=50, **options) as cluster,
        Client(cluster),
    ):
        with ptfmt.open(path, "r+") as ck:
            da.store(arrays["a"], ck["a"], lock=False)
            with pytest.raises(KilledWorker):
                fatal = arrays["b"].map_blocks(die_at_the_last_block, meta=data["b"][:0])
                da.store(fatal, ck["b"], lock=False)
        with ptfmt.open(path, "r+") as ck:
            assert ck.missing() == ["b", "c"]
            for name in ck.missing():
                for index in ck[name].missing():
                    da.store(arrays[name][index], ck[name], regions=index, lock=False)
    ptfmt.finalize(path)
    assert_as_converted(path, data, max_shard_size=500)


@forks
@pytest.mark.torch
@pytest.mark.needs("transformers")
def test_gloo_ranks_fill_a_model_that_transformers_loads_though_one_is_killed(tmp_path):
    output = run_python(Path(__file__).with_name("sharded_job.py"), cwd=tmp_path)
    report = json.loads(output.splitlines()[-1])
    assert report["statuses"] == [[0, -signal.SIGKILL], [0, 0]]
    assert 0 < report["missing"] < report["tensors"] and report["shards"] > 2
    (tmp_path / "out" / "config.json").unlink()
    assert report["equal"] and files_in(tmp_path / "out") == files_in(tmp_path / "converted")
