"""File systems with one connection or one position: FTP, SFTP, and archives through fsspec."""

import multiprocessing
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import ptfmt
from ptfmt._io.opening import open_source
from tests.support.archives import tarred
from tests.support.arrays import same_bits
from tests.support.file_servers import ftp_server, sftp_server
from tests.support.model import ARRAYS, CLEAN, check, sharded
from tests.support.safetensors_files import as_safetensors
from tests.support.saving import saved

pytestmark = pytest.mark.needs("fsspec")
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks")

OLD = {f"w{n}": np.arange(20_000, dtype=np.float32).reshape(100, -1) + n for n in range(8)}
NEW = {name: -array for name, array in OLD.items()}
SERVERS = [
    pytest.param(ftp_server, marks=pytest.mark.needs("pyftpdlib")),
    pytest.param(sftp_server, marks=pytest.mark.needs("paramiko")),
]


class Site(NamedTuple):
    folder: object
    root: str
    options: dict

    def url(self, name="model.pt", data=None):
        if data is not None:
            (self.folder / name).write_bytes(data)
            os.utime(self.folder / name, (1e9, 1e9))
        return f"{self.root}/{name}"


@pytest.fixture(params=SERVERS)
def site(request, tmp_path):
    (tmp_path / "run").mkdir()
    with request.param(tmp_path) as (root, options):
        yield Site(tmp_path / "run", f"{root}/run", options)


def read_on_threads(*checkpoints):
    wanted = [(ck, name) for name in OLD for ck in checkpoints]
    with ThreadPoolExecutor(4) as pool:
        arrays = list(pool.map(lambda pair: pair[0][pair[1]].numpy(), wanted))
    return all(same_bits(a, OLD[name]) for a, (_, name) in zip(arrays, wanted, strict=True))


def in_a_fork(function):
    """What a function returns or raises there."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(repr(error))

    worker = multiprocessing.get_context("fork").Process(target=run)
    worker.start()
    assert ours.poll(60)
    result = ours.recv()
    worker.join()
    return result


def test_threads_take_turns_even_in_two_checkpoints(site):
    url = site.url(data=saved(OLD))
    with (
        ptfmt.open(url, storage_options=site.options) as one,
        ptfmt.open(url, storage_options=site.options) as two,
    ):
        assert read_on_threads(one, two)


def test_a_source_says_whether_threads_help(site):
    import fsspec

    data = saved(OLD)
    assert not open_source(site.url(data=data), site.options).parallel
    fsspec.filesystem("memory").pipe_file("/threads.pt", data)
    assert open_source("memory://threads.pt").parallel


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_has_its_own_connection(site):
    with ptfmt.open(site.url(data=saved(OLD)), storage_options=site.options) as ck:
        assert same_bits(in_a_fork(ck["w3"].numpy), OLD["w3"])
        assert same_bits(ck["w4"].numpy(), OLD["w4"])


def test_a_connection_that_ends_is_made_again(site, monkeypatch):
    from ptfmt._io.connections import resolve

    made = []

    def noting(location, **options):
        made.append(resolve(location, **options))
        return made[-1]

    monkeypatch.setattr("ptfmt._io.connections.resolve", noting)
    with ptfmt.open(site.url(data=saved(OLD)), storage_options=site.options) as ck:
        filesystem = made[-1][0]
        if site.root.startswith("ftp"):
            filesystem.ftp.sendcmd("QUIT")
        else:
            filesystem.client.close()
        assert same_bits(ck["w4"].numpy(), OLD["w4"])
    check(site.url(), OLD, storage_options=site.options)


def test_a_folder_of_shards(site):
    for name, data in sharded().items():
        site.url(name, data)
    check(site.root, storage_options=site.options)


def test_a_file_that_changes_within_its_second_gives_no_mix(site):
    (site.folder / "m").write_bytes(as_safetensors(OLD))
    os.utime(site.folder / "m", (2**31 - 1, 2**31 - 1))
    with ptfmt.open(site.url("m"), storage_options=site.options) as ck:
        (site.folder / "m").write_bytes(as_safetensors(NEW))
        os.utime(site.folder / "m", (2**31 - 1, 2**31 - 1))
        assert same_bits(ck["w5"][50], OLD["w5"][50])


def test_a_replaced_file_is_noticed(site):
    with ptfmt.open(site.url(data=saved(OLD)), storage_options=site.options) as ck:
        ptfmt.save(NEW, site.url(), storage_options=site.options)
        with pytest.raises(ptfmt.CorruptError, match="changed or replaced"):
            ck["w5"].numpy()
    check(site.url(), NEW, storage_options=site.options)
    assert os.listdir(site.folder) == ["model.pt"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("old", [CLEAN, None], ids=["replacing", "new"])
def test_a_failure_during_the_upload_leaves_what_was_there(site, monkeypatch, failure, old):
    if site.root.startswith("ftp"):
        from fsspec.implementations.ftp import FTPFile as File
    else:
        from paramiko import SFTPFile as File
    write = File.write

    def write_and_fail(file, data):
        write(file, data)
        raise failure

    monkeypatch.setattr(File, "write", write_and_fail)
    with pytest.raises(failure):
        ptfmt.save(NEW, site.url(data=old), storage_options=site.options)
    assert [path.read_bytes() for path in site.folder.iterdir()] == ([old] if old else [])


def test_shards_replace_shards(site):
    for arrays in (OLD, NEW):
        target = site.url("model.safetensors")
        options = {"storage_options": site.options, "overwrite": True}
        files = ptfmt.convert(saved(arrays), target, max_shard_size=400_000, **options).files
        check(site.folder, arrays)
        assert len(os.listdir(site.folder)) == len(files) == 3


@pytest.mark.needs("upath")
def test_a_upath_brings_its_options(site):
    from upath import UPath

    path = UPath(site.url(), **site.options)
    ptfmt.save(ARRAYS, path)
    check(path)
    assert (site.folder / "model.pt").read_bytes() == CLEAN
    ptfmt.convert(CLEAN, path.with_name("other.pt"))
    check(site.folder / "other.pt")


def test_a_silent_ftp_server_ends_in_a_time_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"ftp://127.0.0.1:{silent.getsockname()[1]}/model.pt"
        with pytest.raises(TimeoutError, match=r"after [\d.]+ seconds.*model\.pt"):
            ptfmt.open(url, storage_options={"timeout": 0.05})


@pytest.mark.parametrize("how", ["chain", "path option", "open file"])
def test_threads_in_a_tar(tmp_path, how):
    path = tmp_path / "a.tar"
    path.write_bytes(tarred({"m": saved(OLD)}))
    with path.open("rb") as file:
        url = f"tar://m::{path.as_uri()}" if how == "chain" else "tar://m"
        options = {"chain": {}, "path option": {"fo": str(path)}, "open file": {"fo": file}}[how]
        with ptfmt.open(url, storage_options=options) as one:
            file.seek(0)
            with ptfmt.open(url, storage_options=options) as two:
                assert all(read_on_threads(one, two) for _ in range(10))


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_cannot_share_a_file_in_the_options(tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(tarred({"m": saved(OLD)}))
    with path.open("rb") as file, ptfmt.open("tar://m", storage_options={"fo": file}) as ck:
        assert "a forked process cannot share" in in_a_fork(ck["w3"].numpy)
    with ptfmt.open("tar://m", storage_options={"fo": str(path)}) as ck:
        assert same_bits(in_a_fork(ck["w3"].numpy), OLD["w3"])
