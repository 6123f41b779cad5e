"""Shards that are written by threads, by processes and by a Dask cluster."""

import contextlib
import multiprocessing
import os
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.io.test_object_stores import moto  # noqa: F401
from tests.support.arrays import ramp
from tests.support.damage import flip
from tests.support.marks import symlinks
from tests.support.saving import saved_at

pytestmark = [pytest.mark.usefixtures("cli"), pytest.mark.filterwarnings("ignore::UserWarning")]
needs_dask = pytest.mark.needs("dask", "distributed")
needs_s3 = pytest.mark.needs("moto", "s3fs")


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@contextlib.contextmanager
def in_a_lasting_folder(tmp_path_factory):
    """Workers outlive the test that starts them, whose own folder is deleted when it passes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("workers"))
        yield


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        with in_a_lasting_folder(tmp_path_factory):
            list(pool.map(time.sleep, [0.1, 0.1]))  # Two tasks at once start both workers.
        yield pool


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    from distributed import Client, LocalCluster

    folder = str(tmp_path_factory.mktemp("dask"))
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": folder}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options["env"] = {"AWS_EC2_METADATA_DISABLED": "true"}
    with in_a_lasting_folder(tmp_path_factory):
        cluster = LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options)
    with cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def cluster(client):
    return client.get_executor()


@pytest.fixture(params=["threads", "processes", pytest.param("cluster", marks=needs_dask)])
def executor(request):
    return request.getfixturevalue(request.param)


def model(start=0):
    arrays = {name: ramp(50, start=start + 100 * n) for n, name in enumerate("abcd")}
    arrays["b"][:3] = 1e9
    arrays["d"][:3] = 1e9, 1e-9, -1e-9
    return arrays


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m.npz"])
@pytest.mark.parametrize("size", [100, None])
def test_the_files_and_counts_are_those_of_one_process(executor, name, size):
    quantized = ptfmt.QuantizedTensor(ramp(3, 4, dtype="int8"), [1.0, 2.0, 3.0], [0, 1, 2], 0)
    saved_at("source.pt", {**model(), "q": quantized})
    options = {"dtype": "float16", "max_shard_size": size, "dequantize": True, "force_dtype": True}
    ptfmt.convert("source.pt", f"alone/{name}", **options)
    calls = []
    options["progress"] = lambda *call: calls.append(call)
    result = ptfmt.convert("source.pt", f"shared/{name}", executor=executor, **options)
    assert files_in("shared") == files_in("alone")
    assert list(result.overflows.items()) == [("b", 3), ("d", 1)] and result.flushed == {"d": 2}
    assert len(calls) == (5 if size else 1) and calls[-1] == (424, 424)
    assert ptfmt.open(result.files[-1])["c"].numpy().tolist() == model()["c"].tolist()


def test_each_shard_is_one_task_and_the_index_comes_last():
    seen = []

    class Watched(ThreadPoolExecutor):
        def submit(self, task):
            future = super().submit(task)
            future.result()
            seen.append(os.listdir("out"))
            return future

    with Watched(1) as pool:
        ptfmt.convert(model(), "out/m.pt", max_shard_size=400, executor=pool)
    assert [len(names) for names in seen] == [1, 2]
    assert sorted(os.listdir("out"))[-1] == "m.pt.index.json"


@pytest.mark.parametrize("damaged", "ad")
@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_a_failed_task_leaves_the_old_set(executor, name, damaged):
    options = {"max_shard_size": 200, "executor": executor}
    ptfmt.convert(model(), f"out/{name}", **options)
    before = files_in("out")
    flip(saved_at("source.pt", model(7)), model(7)[damaged])
    with pytest.raises(ptfmt.CorruptError, match=f"tensor '{damaged}'"):
        ptfmt.convert("source.pt", f"out/{name}", **options)
    with pytest.raises(FileExistsError):
        ptfmt.convert(model(7), f"out/{name}", overwrite=False, **options)
    assert files_in("out") == before


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
@pytest.mark.parametrize("size", [100, None])
def test_what_a_worker_ruins_by_rounding_leaves_the_old_set(executor, name, size):
    options = {"max_shard_size": size, "executor": executor, "dtype": "float16"}
    ptfmt.convert({"a": ramp(50), "b": ramp(50)}, f"out/{name}", **options)
    before = files_in("out")
    saved_at("source.pt", {**model(), "e": np.full(50, 1e-9, np.float32)})
    with pytest.raises(ptfmt.UnsupportedError, match="3 in 'b', 1 in 'd', and 'e' would be all"):
        ptfmt.convert("source.pt", f"out/{name}", **options)
    assert files_in("out") == before


def test_shards_can_replace_their_own_source(executor):
    options = {"max_shard_size": 200, "executor": executor}
    index = ptfmt.convert(model(), "m.safetensors", **options).files[-1]
    options |= {"max_shard_size": 400, "overwrite": True}
    ptfmt.convert(index, "m.safetensors", dtype="float64", **options)
    assert ptfmt.load(index)["d"].tolist() == model()["d"].tolist()


@pytest.mark.parametrize("size", [200, None])
@symlinks
def test_a_relative_target_means_what_it_does_to_the_caller(processes, size):
    os.makedirs("deep/folder")
    os.symlink("deep/folder", "link")
    result = ptfmt.convert(model(), "link/../m.pt", max_shard_size=size, executor=processes)
    assert sorted(os.listdir("deep")) == sorted(["folder", *map(os.path.basename, result.files)])
    written = os.path.realpath(result.files[-1])
    assert ptfmt.load(written)["d"].tolist() == model()["d"].tolist()


def test_a_source_that_workers_cannot_reach(processes):
    path = saved_at("source.pt", model())
    options = {"max_shard_size": 200, "executor": processes}
    with open(path, "rb") as file, pytest.raises(ptfmt.UnsupportedError, match="by path"):
        ptfmt.convert(file, "out/m.pt", **options)
    assert os.listdir("out") == []


@pytest.mark.needs("fsspec")
@pytest.mark.parametrize("size", [200, None])
def test_a_target_that_workers_do_not_share(processes, size):
    target = f"memory://{uuid.uuid4().hex}/m.pt"
    with pytest.raises(FileNotFoundError, match="cannot see"):
        ptfmt.convert(model(), target, max_shard_size=size, executor=processes)
    with pytest.raises(FileNotFoundError):
        ptfmt.open(target + ".index.json")


def test_what_is_no_executor():
    with pytest.raises(ptfmt.UnsupportedError, match="Executor"):
        ptfmt.convert(model(), "m.pt", executor=4)


@needs_dask
def test_from_a_dask_array(client):
    import dask.array as da

    arrays = {
        name: da.arange(600.0, chunks=100).reshape(6, 100) * n for n, name in enumerate("abc")
    }
    tree = {name: lazy.from_array(array) for name, array in arrays.items()}
    with pytest.raises(ptfmt.UnsupportedError, match="get_executor"):
        ptfmt.convert(tree, "m.safetensors", executor=client)
    options = {"dtype": "float32", "max_shard_size": 1, "executor": client.get_executor()}
    written = ptfmt.load(ptfmt.convert(tree, "m.safetensors", **options).files[-1])
    for n, name in enumerate("abc"):
        np.testing.assert_array_equal(written[name], np.arange(600).reshape(6, 100) * n)


@needs_dask
def test_a_functions_error_comes_back_from_a_worker(cluster):
    tree = {"bad": lazy.from_function(lambda index: 1 / 0, 3, "float32"), **model()}
    with pytest.raises(ZeroDivisionError, match="tensor 'bad'"):
        ptfmt.convert(tree, "m.pt", max_shard_size=200, executor=cluster)
    assert os.listdir() == []


@needs_s3
@needs_dask
def test_from_s3_to_s3_on_a_cluster(cluster, moto):  # noqa: F811
    from fsspec.core import url_to_fs

    root, storage_options = f"s3://{uuid.uuid4().hex}", moto[0]
    filesystem = url_to_fs(root, **storage_options)[0]
    filesystem.mkdir(root)
    source, target = f"{root}/source.pt", f"{root}/out/m.safetensors"

    def convert(arrays, damaged=None):
        saved_at("source.pt", arrays)
        if damaged:
            flip("source.pt", arrays[damaged])
        filesystem.put_file("source.pt", source)
        options = {"max_shard_size": 200, "dtype": "float16", "executor": cluster}
        options |= {"force_dtype": True, "storage_options": storage_options}
        return ptfmt.convert(source, target, **options)

    def objects():
        filesystem.invalidate_cache()
        return {name: filesystem.cat_file(name) for name in filesystem.find(f"{root}/out")}

    with pytest.raises(ptfmt.CorruptError):
        convert(model(), damaged="d")
    assert objects() == {}
    for start in 0, 7:
        result = convert(model(start))
        assert result.overflows == {"b": 3, "d": 1}
        written = ptfmt.load(result.files[-1], storage_options=storage_options)
        assert written["c"].tolist() == model(start)["c"].tolist()
    before = objects()
    with pytest.raises(ptfmt.CorruptError):
        convert(model(), damaged="d")
    assert len(before) == 3 and objects() == before
