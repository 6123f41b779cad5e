"""A tensor in a file pickles as its path or URL, and so does that only for workers."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.storage.test_contract import CHECKED, UNCHECKED, KiB, stored, values_of
from tests.support.archives import put
from tests.support.arrays import same
from tests.support.marks import processes

VALUES = values_of(64 * KiB)
STORES = CHECKED | UNCHECKED
del STORES["gzip"]  # It is in no file once it is unpacked, so it pickles as its bytes.


@pytest.mark.parametrize("store", STORES)
def test_only_workers_get_the_path(store, tmp_path):
    source = stored(STORES[store](VALUES), tmp_path)
    with ptfmt.open(source) as ck, ptfmt.open(source, shared=True) as shared:
        for value in ck["w"], ck.tree, ck["w"].storage, lazy.transpose(ck["w"]):
            with pytest.raises(ptfmt.UnsupportedError, match=r"ptfmt\.save.*to_torch.*shared=True"):
                pickle.dumps(value)
        copies = [pickle.loads(ForkingPickler.dumps(ck["w"])), copy.deepcopy(ck.tree)["w"]]
        copies += [pickle.loads(pickle.dumps(shared["w"])), copy.copy(ck["w"])]
        assert all(same(tensor.numpy(), VALUES) for tensor in copies)


@processes
def test_a_worker_that_opened_nothing_can_send_a_tensor_back(tmp_path):
    source = put(tmp_path, STORES["safetensors"](VALUES))
    spawn = multiprocessing.get_context("spawn")
    with ptfmt.open(source) as ck, ProcessPoolExecutor(1, spawn) as pool:
        assert same(pool.submit(copy.copy, ck["w"]).result().numpy(), VALUES)


@pytest.mark.torch
def test_torch_does_not_save_the_path_in_the_place_of_the_values(torch, tmp_path):
    with ptfmt.open(put(tmp_path, STORES["pt"](VALUES))) as ck:
        with pytest.raises(ptfmt.UnsupportedError, match="to_torch"):
            torch.save(ck.tree, io.BytesIO())
        torch.save(ptfmt.to_torch(ck.tree), tmp_path / "copy.pt")
    assert same(torch.load(tmp_path / "copy.pt")["w"].numpy(), VALUES)


@pytest.mark.parametrize("store", ["pt", "deflated", "safetensors"])
def test_a_tensor_in_memory_has_no_path_to_give_away(store):
    with ptfmt.open(STORES[store](VALUES)) as ck:
        assert same(pickle.loads(pickle.dumps(ck["w"])).numpy(), VALUES)


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors"])
def test_a_deep_copy_keeps_its_file_when_the_path_is_replaced(tmp_path, name):
    path = tmp_path / name
    ptfmt.convert({"w": np.zeros(3)}, path)
    with ptfmt.open(path) as checkpoint:
        twin = copy.deepcopy(checkpoint.tree)
    ptfmt.convert({"w": np.ones(3)}, path)
    assert twin["w"].numpy().tolist() == [0, 0, 0]


@pytest.mark.needs("fsspec")
def test_a_cached_url_can_be_shared_and_reports_progress(tmp_path):
    ptfmt.save({"w": np.arange(5.0)}, tmp_path / "m.pt")
    url, reports = f"simplecache::file://{tmp_path.as_posix()}/m.pt", []
    options = {"storage_options": {"simplecache": {"cache_storage": str(tmp_path / "cache")}}}
    with ptfmt.open(url, shared=True, progress=lambda *done: reports.append(done), **options) as ck:
        assert ck["w"][1] == 1 and reports[-1] == (40, 40)
        assert pickle.loads(pickle.dumps(ck["w"]))[4] == 4
