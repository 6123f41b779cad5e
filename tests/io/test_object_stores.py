"""Object stores: moto's S3 server on loopback, and fsspec's memory store for all the others."""

import collections
import contextlib
import gc
import json
import logging
import pathlib
import sys
import threading
import uuid
import zlib
from base64 import b64decode
from urllib.parse import parse_qs

import numpy as np
import pytest

import ptfmt
from ptfmt._io.opening import open_sink
from ptfmt._io.uploads import part_size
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


class Log(list):
    """The range of each request. `hook` may answer one itself, with a status and S3's code."""

    hook = None


@pytest.fixture(scope="module")
def moto():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        app, log = create_backend_app("s3"), Log()

        def logged(environ, start_response):
            log.append(environ.get("HTTP_RANGE"))
            refusal = log.hook and log.hook(environ)
            if not refusal:
                return app(environ, start_response)
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(refusal[0], [("Content-Type", "application/xml")])
            return [f"<Error><Code>{refusal[1]}</Code><Message>no</Message></Error>".encode()]

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, logged, threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"key": "testing", "secret": "testing", "default_block_size": 5 << 20}
        options["endpoint_url"] = f"http://127.0.0.1:{server.server_port}"
        yield {**options, "client_kwargs": {"region_name": "eu-west-1"}}, log
        server.shutdown()


@pytest.fixture
def s3(moto):
    yield Store(f"s3://{uuid.uuid4().hex}", *moto)
    moto[1].hook = None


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


@pytest.mark.parametrize("size", [10, 18 << 20])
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
            assert same_bits(ck[name].numpy(), arrays[name])
            assert len(s3.log) <= 2 + arrays[name].nbytes // 2**22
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


def test_a_remote_index_cannot_chain_to_another_url(store):
    name = "xy::memory"
    store.url("run/index.json", json.dumps({"weight_map": {"codes": name}}).encode())
    store.filesystem.pipe_file(store.url(f"run/{name}"), CLEAN)
    for cache in ("", "simplecache::"):
        options = {"s3": store.options} if store.options else {}
        with pytest.raises(ptfmt.CorruptError, match="missing"):
            ptfmt.open(cache + store.url("run/index.json"), storage_options=options)


@needs_s3
@pytest.mark.parametrize("cache", ["filecache", "simplecache", "blockcache"])
def test_a_save_through_a_cache_is_read_back(s3, tmp_path, cache):
    url, options = f"{cache}::{s3.url()}", {"s3": s3.options, "cache_storage": str(tmp_path)}
    for number in (1, 2):
        arrays = {"w": np.full(20_000, number)}
        ptfmt.save(arrays, url, storage_options=options)
        check(url, arrays, storage_options=options)


@needs_s3
def test_a_cache_of_blocks_joins_no_versions(s3, tmp_path):
    options = {"s3": s3.options, "cache_storage": str(tmp_path)}
    for number in (1, 2):
        url = "blockcache::" + s3.url(data=as_safetensors({"w": np.full(6 << 18, number, "f4")}))
        with ptfmt.open(url, storage_options=options) as ck:
            assert ck["w"][0] == number


def test_a_folder_behind_a_cache(store):
    for name, data in sharded().items():
        store.url(f"run/{name}", data)
    options = {"s3": store.options} if store.options else {}
    check("simplecache::" + store.url("run"), storage_options=options)


@pytest.mark.needs("upath")
def test_a_upath(store):
    from upath import UPath

    for name, data in sharded().items():
        store.url(f"run/{name}", data)
    root = UPath(store.root, **store.options)
    check(root / "run")
    check(root / "run" / "model.safetensors.index.json")
    ptfmt.save(ARRAYS, root / "model.pt")
    assert store.read() == CLEAN and ptfmt.check(root / "model.pt") == ptfmt.check(CLEAN)
    options = {"s3": store.options} if store.options else {}
    check(UPath("simplecache::" + store.url(), **options))


def test_a_failed_conversion_keeps_the_old_shards(store):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    old, new = ({name: np.full(3, n) for name in "abc"} for n in (1, 2))
    target, folder = store.url("run[1]/model.safetensors"), store.url("run[1]")
    options = {"max_shard_size": 24, "overwrite": True, "storage_options": store.options}
    ptfmt.convert(saved(old), target, **options)
    with pytest.raises(KeyboardInterrupt):
        ptfmt.convert(saved(new), target, progress=interrupt, **options)
    check(folder, old, storage_options=store.options)
    ptfmt.convert(saved(new), target, **options)
    check(folder, new, storage_options=store.options)
    assert len(store.filesystem.ls(folder, refresh=True)) == 4


DENIED = "403 Forbidden", "AccessDenied"
PARTS = {"w": random_array((17 << 20,), "uint8")}  # three of them


def part_number(environ):
    return int(parse_qs(environ["QUERY_STRING"]).get("partNumber", [0])[0])


def open_uploads(s3):
    return s3.filesystem.list_multipart_uploads(s3.root.removeprefix("s3://"))


@needs_s3
@pytest.mark.parametrize("client", [{}, {"verify": False}], ids=["sent by urllib3", "sent by s3fs"])
def test_parts_are_sent_at_once_with_their_checksums(s3, client):
    together, parts = threading.Barrier(3, timeout=10), []

    def hook(environ):
        if part_number(environ):
            together.wait()
            parts.append((part_number(environ), environ["HTTP_X_AMZ_CHECKSUM_CRC32"]))

    s3.log.hook, data = hook, saved(PARTS, name="model")
    options = {**s3.options, "client_kwargs": {**s3.options["client_kwargs"], **client}}
    ptfmt.save(PARTS, s3.url(), storage_options=options)
    crcs = [zlib.crc32(data[at : at + (8 << 20)]) for at in range(0, len(data), 8 << 20)]
    assert [int.from_bytes(b64decode(crc), "big") for _, crc in sorted(parts)] == crcs
    assert s3.read() == data
    assert same_bits(ptfmt.load(s3.url(), storage_options=options)["w"], PARTS["w"])


@needs_s3
@pytest.mark.parametrize("status", [DENIED, ("503 Slow Down", "SlowDown")])
def test_a_request_that_fails_once_is_made_again(s3, pauses, status):
    seen = collections.Counter()

    def hook(environ):
        is_late = environ.get("HTTP_RANGE", "").startswith("bytes=12")
        kind = "part" if part_number(environ) else "range" if is_late else None
        seen[kind] += 1
        return status if kind and seen[kind] == 1 else None

    s3.log.hook = hook
    ptfmt.save(PARTS, s3.url(), storage_options=s3.options)
    assert same_bits(ptfmt.load(s3.url(), storage_options=s3.options)["w"], PARTS["w"])
    assert seen["part"] == 4 and seen["range"] == 2


@needs_s3
@pytest.mark.parametrize("client", [{}, {"verify": False}], ids=["sent by urllib3", "sent by s3fs"])
@pytest.mark.parametrize("failure", [PermissionError, KeyboardInterrupt])
def test_a_failure_among_the_parts_leaves_nothing_behind(s3, failure, client):
    stalled, over = threading.Event(), threading.Event()

    def hook(environ):
        if part_number(environ) == 2:
            stalled.set()
            hook.was_waited_for = not over.wait(10)
            return DENIED
        if part_number(environ) and failure is PermissionError:
            return stalled.wait(10) and DENIED

    def progress(done, total):
        if done == total and stalled.wait(10) and failure is KeyboardInterrupt:
            raise KeyboardInterrupt

    url, s3.log.hook, hook.was_waited_for = s3.url(data=CLEAN), hook, False
    options = {**s3.options, "client_kwargs": {**s3.options["client_kwargs"], **client}}
    with pytest.raises(failure):
        ptfmt.save(PARTS, url, storage_options=options, progress=progress)
    over.set()
    assert not hook.was_waited_for and not [t for t in threading.enumerate() if "ptfmt" in t.name]
    assert s3.read() == CLEAN and open_uploads(s3) == []


@needs_s3
def test_reserved_space_reaches_s3_as_zeros(s3):
    tree = {"a": ptfmt.empty(9 << 20, "uint8"), "b": ptfmt.empty(3, "float32")}
    ptfmt.save(tree, s3.url(), skip_data=True, storage_options=s3.options)
    assert s3.read() == saved(tree, name="model", skip_data=True)


@needs_s3
def test_a_failure_to_ask_is_no_proof_that_a_name_is_free(s3):
    url = s3.url("model.safetensors", b"precious")
    s3.log.hook = lambda environ: environ["REQUEST_METHOD"] in ("HEAD", "GET") and DENIED
    with pytest.raises(OSError, match=r"model\.safetensors"):
        ptfmt.convert(CLEAN, url, overwrite=False, storage_options=s3.options)
    s3.log.hook = None
    assert s3.read("model.safetensors") == b"precious"


@needs_s3
def test_a_failed_copy_leaves_a_whole_set_of_shards(s3):
    old, new = ({name: np.full(3, n) for name in "abc"} for n in (1, 2))
    url, options = s3.url("m.safetensors"), {"max_shard_size": 24, "storage_options": s3.options}
    ptfmt.convert(saved(old), url, **options)
    s3.log.hook = lambda e: "HTTP_X_AMZ_COPY_SOURCE" in e and "2-of" in e["PATH_INFO"] and DENIED
    with pytest.raises(PermissionError):
        ptfmt.convert(saved(new), url, **options)
    check(url + ".index.json", new, storage_options=s3.options)


@needs_s3
def test_a_bucket_that_may_be_read_but_not_listed(s3):
    keys = {s3.url(name, data).removeprefix("s3:/") for name, data in unzipped(CLEAN).items()}
    s3.log.hook = lambda environ: environ["PATH_INFO"] not in keys and DENIED
    check(s3.url("model/data.pkl"), storage_options=s3.options)


@needs_s3
def test_an_object_that_shrinks(s3):
    with ptfmt.open(
        s3.url(data=saved({"a": np.ones(9999), "b": np.ones(9999)})), storage_options=s3.options
    ) as ck:
        s3.url(data=b"short")
        with pytest.raises(ptfmt.CorruptError, match="changed or replaced"):
            ck["b"].numpy()


def test_a_file_object_that_reads_ahead_is_read_in_order():
    from fsspec import AbstractFileSystem
    from fsspec.spec import AbstractBufferedFile

    arrays = {str(n): np.full(400_000 if n % 2 else 9, n) for n in range(8)}
    data, fetched = saved(arrays), []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(data[start:end]))
            return data[start:end]

    loaded = ptfmt.load(File(AbstractFileSystem(), "m", block_size=2 << 20, size=len(data)))
    assert all(same_bits(loaded[name], array) for name, array in arrays.items())
    assert sum(fetched) < 1.05 * len(data)


@pytest.mark.parametrize("fails", [False, True])
def test_a_zonal_bucket_keeps_the_old_object_until_the_new_one_is_whole(monkeypatch, fails):
    """As in gcsfs, an upload replaces the object when it begins, and nothing can be copied."""
    from fsspec.implementations.memory import MemoryFileSystem

    class Zonal(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def put_file(self, local, remote, *, finalize_on_close):
            self.pipe_file(remote, pathlib.Path(local).read_bytes()[: 9 if is_failing else None])
            if is_failing:
                raise ConnectionResetError

        def mv_file(self, old, new):
            self.store[new] = self.store.pop(old)

        def cp_file(self, old, new):
            raise NotImplementedError

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Zonal)
    old, new = ({name: np.full(3, n) for name in "abc"} for n in (1, 2))
    for shards, name in ((None, "m.pt"), (24, "m.pt.index.json")):
        root, is_failing = f"gs://{uuid.uuid4().hex}", False
        ptfmt.convert(saved(old), f"{root}/m.pt", max_shard_size=shards)
        names, is_failing = Zonal().find(root), fails
        with pytest.raises(ConnectionResetError) if fails else contextlib.nullcontext():
            ptfmt.convert(saved(new), f"{root}/m.pt", max_shard_size=shards)
        check(f"{root}/{name}", old if fails else new)
        assert Zonal().find(root) == names


@needs_s3
def test_an_upload_that_is_dropped_publishes_nothing(s3):
    sink = open_sink(s3.url(data=CLEAN), None, s3.options)
    sink.write_at(0, b"half")
    del sink
    gc.collect()
    assert s3.read() == CLEAN


@needs_s3
@pytest.mark.parametrize("planned", [True, False])
def test_parts_are_large_enough_for_their_number(s3, monkeypatch, planned):
    """The limits are scaled down, from 10,000 parts to 4. Parts of the least size would be 5."""
    monkeypatch.setattr("ptfmt._io.uploads._PLANNED_PARTS", 3)
    monkeypatch.setattr("ptfmt._io.uploads._GROWTH", 2)
    arrays = {str(n): np.full(1 << 20, n, np.uint8) for n in range(33)}
    if planned:
        ptfmt.save(arrays, s3.url(), storage_options=s3.options)
    else:
        with ptfmt.Writer(s3.url(), storage_options=s3.options) as writer:
            for name, array in arrays.items():
                writer[name] = array
    parts = s3.filesystem.info(s3.url(), refresh=True)["ETag"].strip('"').partition("-")[2]
    assert 1 < int(parts) <= 4
    assert same_bits(ptfmt.load(s3.read())["32"], arrays["32"])


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize("size", [48 << 30, 49 << 30, 489 << 30, 5 << 40])
def test_the_largest_files_fit_in_10_000_parts(size, planned):
    parts, offset = [], 0
    while offset < size:
        parts.append(part_size(offset, size if planned else 0))
        offset += parts[-1]
    assert len(parts) <= 10_000 and min(parts) >= 5 << 20 and max(parts) <= 5 << 30


@needs_s3
def test_more_than_s3_takes_is_refused_at_once(s3):
    with pytest.raises(ptfmt.UnsupportedError, match="more than S3 takes"):
        open_sink(s3.url(), None, s3.options).expect(10_000 * (5 << 30) + 1)


@pytest.fixture
def listed():
    """A store that, like adlfs, answers `info` from the listing of the parent if it has one."""
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    class Listed(MemoryFileSystem):
        protocol = "listed"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("listed://"))

        def ls(self, path, detail=True, **options):
            path = self._strip_protocol(path)
            if path not in self.dircache:
                self.dircache[path] = super().ls(path, detail=True)
            return self.dircache[path]

        def info(self, path, **options):
            path = self._strip_protocol(path)
            files = [entry for entry in self._ls_from_cache(path) or () if entry["name"] == path]
            return files[0] if files else super().info(path)

        def invalidate_cache(self, path=None):
            self.dircache.pop(path, None)

    fsspec.register_implementation("listed", Listed, clobber=True)
    store = Store(f"memory://{uuid.uuid4().hex}", {})
    return store, store.root.replace("memory", "listed"), Listed()


def test_a_cached_listing_hides_no_change(listed):
    store, root, filesystem = listed
    old, new = ({"w": np.full((300, 100), n, np.float32)} for n in (1, 2))
    filesystem.ls(root)
    store.url("m", as_safetensors(old))
    with ptfmt.open(f"{root}/m") as ck:
        filesystem.ls(root)
        store.url("m", as_safetensors(new))
        with pytest.raises(ptfmt.CorruptError, match="changed or replaced"):
            ck["w"][200]


def test_an_unknown_store_takes_only_new_names(listed):
    store, root, filesystem = listed
    ptfmt.save(ARRAYS, f"{root}/model.pt")
    with pytest.raises(ptfmt.UnsupportedError, match="write to a new name"):
        ptfmt.save({}, f"{root}/model.pt")
    assert store.read() == CLEAN
    pair, options = saved({"a": np.ones(3), "b": np.ones(3)}), {"max_shard_size": 24}
    ptfmt.convert(pair, f"{root}/m.safetensors", **options)
    before = filesystem.ls(root)
    with pytest.raises(ptfmt.UnsupportedError, match="write to a new name"):
        ptfmt.convert(pair, f"{root}/m.safetensors", overwrite=True, **options)
    assert filesystem.ls(root) == before
    assert list(ptfmt.load(f"{root}/m.safetensors.index.json")) == ["a", "b"]


@pytest.mark.needs("huggingface_hub")
@pytest.mark.parametrize("fails", [False, True])
def test_the_hub_gets_a_whole_file_or_no_commit(server, monkeypatch, fails):
    from huggingface_hub import HfApi

    commits = []

    def upload_file(api, *, path_or_fileobj, **place):
        commits.append((pathlib.Path(path_or_fileobj).read_bytes(), place))

    def progress(done, total):
        if fails and done == total:
            raise KeyboardInterrupt

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(HfApi, "upload_file", upload_file)
    server.url("api/models/org/model", b'{"id": "org/model"}')
    options = {"endpoint": server.url("").rstrip("/"), "token": "hf_testing"}
    with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
        ptfmt.save(ARRAYS, "hf://org/model/a/model.pt", storage_options=options, progress=progress)
    gc.collect()
    place = {"path_in_repo": "a/model.pt", "repo_id": "org/model", "repo_type": "model"}
    assert commits == ([] if fails else [(CLEAN, {**place, "revision": "main"})])
