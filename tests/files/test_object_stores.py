"""Object stores: moto's S3 server on loopback, and fsspec's memory store for all the others."""

import gc
import logging
import threading
import uuid

import numpy as np
import pytest

import ptfmt
from tests.support.archives import unzipped, zipped
from tests.support.arrays import random_array, same_bits
from tests.support.model import ARRAYS, CLEAN, check, sharded
from tests.support.safetensors_files import as_safetensors
from tests.support.saving import saved

needs_s3 = pytest.mark.needs("moto", "s3fs")
pytestmark = pytest.mark.needs("fsspec")


class Store:
    def __init__(self, root, options, log=None):
        from fsspec.core import url_to_fs

        self.root, self.options, self.log = root, options, log
        self.filesystem = url_to_fs(root, **options)[0]
        self.filesystem.mkdir(root)

    def url(self, name="model.pt", data=None):
        if data is not None:
            self.filesystem.pipe_file(f"{self.root}/{name}", data)
        return f"{self.root}/{name}"

    def read(self, name="model.pt"):
        return self.filesystem.cat_file(self.url(name))


@pytest.fixture(scope="module")
def moto():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        app, log = create_backend_app("s3"), []

        def logged(environ, start_response):
            log.append(environ.get("HTTP_RANGE"))
            return app(environ, start_response)

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, logged, threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"key": "testing", "secret": "testing", "default_block_size": 5 << 20}
        options["endpoint_url"] = f"http://127.0.0.1:{server.server_port}"
        yield {**options, "client_kwargs": {"region_name": "eu-west-1"}}, log
        server.shutdown()


@pytest.fixture
def s3(moto):
    return Store(f"s3://{uuid.uuid4().hex}", *moto)


@pytest.fixture(params=[pytest.param("s3", marks=needs_s3), "memory"])
def store(request):
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return Store(f"memory://{uuid.uuid4().hex}", {})


def test_save_then_read(store):
    ptfmt.save(ARRAYS, store.url(), storage_options=store.options)
    assert store.read() == CLEAN
    check(store.url(), storage_options=store.options)


def test_writer(store):
    with ptfmt.Writer(store.url(), storage_options=store.options) as writer:
        writer["codes"] = ARRAYS["codes"]
    assert same_bits(ptfmt.load(store.read())["codes"], ARRAYS["codes"])


def test_a_save_in_parts_over_its_own_source(store):
    arrays = {"w": random_array((3, 1 << 20), "float32")}
    with ptfmt.open(store.url(data=saved(arrays)), storage_options=store.options) as ck:
        ptfmt.save(ck.tree, store.url(), storage_options=store.options)
    assert store.read() == saved(arrays, name="model")


@pytest.mark.parametrize("size", [10, 12 << 20])
def test_a_failed_save_keeps_the_old_object(store, size):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        url, array = store.url(data=CLEAN), np.zeros(size, np.uint8)
        ptfmt.save(array, url, storage_options=store.options, progress=interrupt)
    gc.collect()
    assert store.read() == CLEAN
    if store.log is not None:
        assert store.filesystem.list_multipart_uploads(store.root.removeprefix("s3://")) == []


@pytest.mark.parametrize(
    ("files", "path"),
    [(sharded(), ""), (sharded(), "/model.safetensors.index.json"), (unzipped(CLEAN), "/model/")],
)
def test_folders(store, files, path):
    for name, data in files.items():
        store.url(f"run/{name}", data)
    loaded = ptfmt.load(store.url(f"run{path}"), storage_options=store.options)
    assert all(same_bits(loaded[name], array) for name, array in ARRAYS.items())


def test_what_cannot_be_opened(store):
    store.url("run/index.json", sharded()["model.safetensors.index.json"])
    with pytest.raises(ptfmt.CorruptError, match="3 of its 3 shards are missing"):
        ptfmt.open(store.url("run"), storage_options=store.options)
    with pytest.raises(ptfmt.NotACheckpointError, match="empty"):
        ptfmt.open(store.url(data=b""), storage_options=store.options)
    with pytest.raises(FileNotFoundError):
        ptfmt.open(store.url("absent.pt"), storage_options=store.options)


def test_an_object_that_changes(store):
    old, new = ({"w": np.full((300, 100), n, np.float32)} for n in (1, 2))
    with ptfmt.open(store.url(data=as_safetensors(old)), storage_options=store.options) as ck:
        assert same_bits(ck["w"][200], old["w"][200])
        store.url(data=as_safetensors(new))
        with pytest.raises(ptfmt.CorruptError, match="changed or replaced"):
            ck["w"][200]
    check(store.url(), new, storage_options=store.options)


def test_shards_of_two_versions_are_not_mixed(store):
    old, new = ({name: np.full(3, n, np.float32) for name in "abc"} for n in (1, 2))
    for name, data in sharded(arrays=old).items():
        store.url(f"run/{name}", data)
    with ptfmt.open(store.url("run"), storage_options=store.options) as ck:
        assert same_bits(ck["a"].numpy(), old["a"])
        for name, data in sharded(arrays=new).items():
            store.url(f"run/{name}", data)
        with pytest.raises(ptfmt.CorruptError, match=r"00002-of.*changed or replaced"):
            ck["b"].numpy()


@needs_s3
def test_requests_for_20_000_tensors(s3, many):
    arrays, data = many
    url = s3.url(data=data)
    s3.log.clear()
    with ptfmt.open(url, storage_options=s3.options) as ck:
        assert list(ck) == list(arrays) and len(s3.log) <= 5
        for name in ("model.layers.0.weight", "model.layers.9999.weight"):
            s3.log.clear()
            assert same_bits(ck[name].numpy(), arrays[name]) and len(s3.log) <= 2
            asked = [map(int, wanted.removeprefix("bytes=").split("-")) for wanted in s3.log]
            assert sum(last + 1 - first for first, last in asked) < arrays[name].nbytes + 2048


def test_other_urls(tmp_path):
    (tmp_path / "runs.zip").write_bytes(zipped({"a.pt": CLEAN, "b.pt": b""}))
    check(f"zip://a.pt::file://{tmp_path}/runs.zip")
    ptfmt.save(ARRAYS, f"file://{tmp_path}/model.pt")
    assert (tmp_path / "model.pt").read_bytes() == CLEAN
    check(f"file://{tmp_path}/model.pt")
    with pytest.raises(ptfmt.UnsupportedError, match="Protocol not known"):
        ptfmt.open("nonesuch://model.pt")
