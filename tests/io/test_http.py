"""Reading over HTTP: few requests, and no wrong values whatever the server does."""

import gzip
import itertools
import json
import multiprocessing
import pickle
import sys
import zipfile
from email.utils import formatdate

import numpy as np
import pytest

import ptfmt
from ptfmt._cli import main
from tests.support.archives import unzipped, zipped, zipped_by_hand
from tests.support.arrays import many_tensors, same_bits
from tests.support.http_server import Answer, Server, etag, ranged, whole
from tests.support.model import ARRAYS, CLEAN, LEGACY, check, sharded, stored_entries
from tests.support.pickles import dense, legacy, storage_id
from tests.support.safetensors_files import as_safetensors
from tests.support.saving import saved

KiB = 1024
OLD = {name: np.full((300, 100), n, np.float32) for n, name in enumerate("abc")}
OLD["b"] += np.arange(100)
NEW = {name: array + 1000 for name, array in OLD.items()}
FORMS = {
    "zip": saved,
    "safetensors": as_safetensors,
    "zip without CRCs": lambda a: zipped_by_hand([(*e[:4], 0) for e in stored_entries(saved(a))]),
    "outer zip": lambda arrays: zipped({"m.safetensors": as_safetensors(arrays)}),
}


def no_validators(data):
    return {}


@pytest.mark.parametrize("validators", [lambda data: {"ETag": '"1"'}, no_validators])
def test_requests_for_20_000_tensors(server, many, validators):
    arrays, data = many
    server.validators = validators
    with ptfmt.open(server.url(data=data)) as ck:
        assert [(name, t.shape) for name, t in ck.items()] == [
            (k, a.shape) for k, a in arrays.items()
        ]
        count, sent = server.drain()
        metadata = data.index(b"archive/data/0") + len(data) - data.index(b"PK\1\2", -2_000_000)
        assert count <= 5 and sent < metadata + 128 * KiB
        for name in ("model.layers.0.weight", "model.layers.9999.weight"):
            assert same_bits(ck[name].numpy(), arrays[name])
            count, sent = server.drain()
            assert count <= 2 + arrays[name].nbytes // 2**22
            assert sent < arrays[name].nbytes + 2 * KiB


def test_the_command_that_lists_asks_for_offsets_only_if_told_to(server, capsys):
    arrays = many_tensors(200)
    data = saved(arrays)
    assert main(["ls", server.url(data=data), "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [(entry["name"], entry["offset"]) for entry in listed] == [(k, None) for k in arrays]
    assert server.drain()[0] <= 5
    assert main(["ls", server.url(), "*.99.*", "--json", "--offsets"]) == 0
    (entry,) = json.loads(capsys.readouterr().out)
    assert entry["offset"] == data.index(arrays[entry["name"]].tobytes())


@pytest.mark.parametrize("form", ["safetensors", "deflated", "outer zip"])
def test_requests_for_other_forms(server, form):
    arrays = many_tensors(2000)
    data = {
        "safetensors": lambda: as_safetensors(arrays),
        "deflated": lambda: zipped(unzipped(saved(arrays)), zipfile.ZIP_DEFLATED),
        "outer zip": lambda: zipped({"m.pt": saved(arrays)}),
    }[form]()
    with ptfmt.open(server.url(data=data)) as ck:
        assert server.drain()[0] <= 5
        assert same_bits(ck["model.layers.999.weight"].numpy(), arrays["model.layers.999.weight"])
        count, sent = server.drain()
        assert count <= 2 and sent < 3 * KiB


@pytest.mark.parametrize("validators", [etag, no_validators])
def test_a_load_of_a_deflated_zip_is_batched(server, validators):
    noise = np.random.default_rng(0).integers(0, 256, 5 << 20, np.uint8)
    arrays = {**many_tensors(200), "noise": noise, "last": np.ones(3)}
    server.validators = validators
    data = zipped(unzipped(saved(arrays)), zipfile.ZIP_DEFLATED)
    loaded = ptfmt.load(server.url(data=data))
    assert all(same_bits(loaded[name], array) for name, array in arrays.items())
    count, sent = server.drain()
    assert count < 15 and sent < len(data) + 200 * KiB


def test_an_unchecked_slice_fetches_only_itself_and_a_load_is_batched(server):
    arrays = {"large": np.arange(2**20).reshape(1024, -1), **many_tensors(2000)}
    url = server.url(data=saved(arrays))
    with ptfmt.open(url, verify=False) as ck:
        server.drain()
        assert same_bits(ck["large"][500:502], arrays["large"][500:502])
        assert server.drain() == (1, 16 * KiB)
    loaded = ptfmt.load(url)
    assert all(same_bits(loaded[name], array) for name, array in arrays.items())
    assert server.drain()[0] < 10


@pytest.mark.parametrize(
    "make", [bytes, gzip.compress, lambda data: zipped(unzipped(data), zipfile.ZIP_BZIP2)]
)
def test_same_values(server, make):
    check(server.url(data=make(CLEAN)))


def test_a_redirect_is_remembered_until_it_expires_and_gets_no_credentials(server):
    server.token = "Bearer 1"
    with Server() as other:
        server.redirects["model.pt"] = other.url("signed", saved(OLD))
        options = {"headers": {"Authorization": "Bearer 1"}}
        with ptfmt.open(server.url(), storage_options=options) as ck:
            assert same_bits(ck["b"].numpy(), OLD["b"]) and server.drain()[0] == 1
            server.redirects["model.pt"] = other.url("signed-anew", other.files.pop("signed"))
            assert same_bits(ck["b"].numpy(), OLD["b"]) and server.drain()[0] == 1
        other.shutdown()
    assert other.credentials == {None}


def test_an_unzipped_folder_on_a_server_with_no_validators(server):
    server.files.update(unzipped(saved(OLD)))
    server.validators = no_validators
    with ptfmt.open(server.url("archive/data.pkl")) as ck:
        server.files.update(unzipped(saved(NEW)))
        assert same_bits(ck["b"][200], OLD["b"][200])


def test_requests_for_a_legacy_stream(server):
    arrays = {str(n): np.full(64, n, np.float32) for n in range(20_000)}
    tree = {key: dense(storage_id(key, 64, None), (64,), (1,)) for key in arrays}
    with ptfmt.open(server.url(data=legacy(tree, arrays))) as ck:
        assert server.drain()[0] <= 5
        assert same_bits(ck["19000"].numpy(), arrays["19000"])
        assert server.drain()[0] <= 2


def test_a_legacy_stream_and_a_member_of_a_zip(server):
    check(server.url(data=LEGACY.read_bytes()), ptfmt.load(LEGACY))
    server.url("runs.zip", zipped({"a.pt": saved(OLD), "b.pt": CLEAN}))
    check(server.url("runs.zip/b.pt"))


CUTS = itertools.cycle([20_000, 0, None])


def broken_off(data, start, stop):
    answer = ranged(data, start, stop)
    return Answer(206, answer.headers, answer.body[: next(CUTS)])


def size_withheld(data, start, stop):
    extent = f"bytes {start}-{min(stop, len(data)) - 1}/*"
    return Answer(206, {"Content-Range": extent}, data[start:stop])


AWKWARD = {
    "ignores ranges": whole,
    "ignores ranges and gives no length": lambda data, *_: Answer(200, {}, data),
    "ignores ranges after the first": lambda d, a, b: (whole if a else ranged)(d, a, b),
    "serves less than asked": lambda data, a, b: ranged(data, a, min(b, a + 20_000)),
    "serves more than asked": lambda data, a, b: ranged(data, max(a - 100, 0), b + 100),
    "breaks off": broken_off,
    "withholds the size": size_withheld,
    "compresses": lambda data, *_: Answer(
        200, {"Content-Encoding": "gzip"}, gzip.compress(data, 1)
    ),
}


@pytest.mark.parametrize("habit", AWKWARD)
def test_an_awkward_server_gives_the_right_values(server, habit):
    server.answer = AWKWARD[habit]
    url = server.url(data=as_safetensors(OLD))  # a format with no checksum to fall back on
    with ptfmt.open(url) as ck:
        assert same_bits(ck["b"][100:200], OLD["b"][100:200])
        assert all(same_bits(ck[name].numpy(), OLD[name]) for name in OLD)


def with_body(change, *, length):
    def answer(data, start, stop):
        body = change(data[start:stop])
        extent = ranged(data, start, stop).headers["Content-Range"]
        return Answer(206, {"Content-Range": extent, **length(body)}, body)

    return answer


LYING = {
    "short": with_body(lambda body: body[4:], length=lambda body: {"Content-Length": len(body)}),
    "short, with no length": with_body(lambda body: body[4:], length=lambda body: {}),
    "long, with no length": with_body(lambda body: b"oops" + body, length=lambda body: {}),
    "another range": lambda data, start, stop: ranged(data, start + 4, stop + 4),
    "always the start": lambda data, start, stop: ranged(data, 0, stop - start),
    "a range called the whole": lambda data, start, stop: whole(data[start:stop]),
    "a range with no extent": lambda data, start, stop: Answer(206, {}, data[start:stop]),
    "a range called the whole, with no length": lambda d, a, b: Answer(200, {}, d[a:] + d[:a][:-1]),
    "no body": lambda data, start, stop: Answer(206, ranged(data, start, stop).headers, b""),
    "a login page": lambda *_: whole(b"<html>" * 99_999),
    "a failure": lambda *_: Answer(503, {}, b""),
}


@pytest.mark.parametrize("habit", LYING)
def test_a_lying_server_gives_an_error(server, habit):
    with ptfmt.open(server.url(data=as_safetensors(OLD))) as ck:
        server.answer = LYING[habit]
        with pytest.raises((OSError, ptfmt.CorruptError), match=r"model\.pt"):
            ck["b"][:10]
        server.answer = ranged
        assert same_bits(ck["b"].numpy(), OLD["b"])


VALIDATORS = {
    "none": no_validators,
    "a time that is not yet past": lambda data: {"Last-Modified": formatdate(2**32, usegmt=True)},
    "a time": lambda data: {"Last-Modified": formatdate(sum(data[-9999:]), usegmt=True)},
    "an ETag": lambda data: {"ETag": f'"{hash(data)}"'},
    "a weak ETag": lambda data: {"ETag": 'W/"1"'},
    "a weak ETag and a time": lambda data: {"ETag": 'W/"1"', **VALIDATORS["a time"](data)},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("validators", VALIDATORS)
def test_a_file_that_changes_gives_the_old_values_or_an_error(server, validators, form):
    server.validators = VALIDATORS[validators]
    old, new = FORMS[form](OLD), FORMS[form](NEW)
    assert len(old) == len(new)
    with ptfmt.open(server.url(data=old)) as ck:
        server.url(data=new)
        for index in (..., 5, np.s_[:, 3]):
            if form != "zip" and validators in (
                "none",
                "a time that is not yet past",
                "a weak ETag",
            ):
                assert same_bits(ck["b"][index], OLD["b"][index])
            else:
                with pytest.raises(ptfmt.CorruptError, match=r"tensor 'b'.*(changed|CRC)"):
                    ck["b"][index]


def test_shards(server):
    server.files.update({f"a b/{name}": data for name, data in sharded().items()})
    server.token = "key=secret"
    url = server.url("a%20b/model.safetensors.index.json?key=secret")
    check(url)
    server.drain()
    with ptfmt.open(url) as ck:
        assert server.drain()[0] == 4
        ck["codes"].numpy()
        assert {name for name, _ in server.log} == {"a b/model-00002-of-00003.safetensors"}
    for number in (1, 3):
        del server.files[f"a b/model-0000{number}-of-00003.safetensors"]
    with pytest.raises(ptfmt.CorruptError, match=r"2 of its 3 .*00001.*00003") as caught:
        ptfmt.open(url)
    assert "secret" not in str(caught.value)


def test_a_folder_that_refuses_what_it_does_not_have(server):
    """So does a bucket that may be read, but not listed."""
    server.files.update({**unzipped(CLEAN), **sharded()})
    del server.files["model/byteorder"], server.files["model-00002-of-00003.safetensors"]
    server.files["runs.zip"] = zipped({"a.pt": CLEAN, "b.pt": b""})
    server.hook = lambda h: None if h.path[1:] in server.files else Answer(403, {}, b"")
    check(server.url("model/data.pkl"))
    check(server.url("runs.zip/a.pt"))
    with pytest.raises(ptfmt.CorruptError, match=r"missing, or may not be read.*00002"):
        ptfmt.open(server.url("model.safetensors.index.json"))
    with pytest.raises(PermissionError, match="403"):
        ptfmt.open(server.url("absent.pt"))


def test_shards_of_two_versions_are_not_mixed(server):
    server.files.update(sharded(arrays=OLD))
    with ptfmt.open(server.url("model.safetensors.index.json")) as ck:
        assert same_bits(ck["a"].numpy(), OLD["a"])
        server.files.update(sharded(arrays=NEW))
        with pytest.raises(ptfmt.CorruptError, match=r"00002-of.*changed or replaced"):
            ck["b"].numpy()


def test_refusals(server):
    with pytest.raises(FileNotFoundError, match="404"):
        ptfmt.open(server.url())
    with pytest.raises(ptfmt.NotACheckpointError, match="empty"):
        ptfmt.open(server.url(data=b""))
    with pytest.raises(ptfmt.UnsupportedError, match="HTTP can only be read"):
        ptfmt.save(ARRAYS, server.url())
    server.token = "Bearer 1"
    with pytest.raises(PermissionError, match=r"401.*storage_options"):
        ptfmt.open(server.url(data=CLEAN))
    check(server.url(), storage_options={"headers": {"Authorization": "Bearer 1"}})


def test_only_other_stores_need_fsspec(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    check(server.url(data=CLEAN))
    with pytest.raises(ptfmt.UnsupportedError, match=r"ptfmt\[remote\]"):
        ptfmt.open("memory://model.pt")


def test_a_range_past_the_end_means_that_the_file_was_replaced(server):
    with ptfmt.open(server.url(data=saved(OLD))) as ck:
        server.url(data=CLEAN)
        with pytest.raises(ptfmt.CorruptError, match="changed or replaced"):
            ck["b"].numpy()


def _send_row(tensor, pipe):
    pipe.send(tensor[7])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_tensors_work_in_other_processes(server):
    with ptfmt.open(server.url(data=saved(OLD)), shared=True) as ck:
        sent = pickle.dumps(ck["b"])
        ours, theirs = multiprocessing.Pipe()
        method = "fork" if sys.platform == "linux" else "spawn"
        worker = multiprocessing.get_context(method).Process(
            target=_send_row, args=(ck["b"], theirs)
        )
        worker.start()
        assert ours.poll(60) and same_bits(ours.recv(), OLD["b"][7])
        worker.join()
    assert len(sent) < 4 * KiB and same_bits(pickle.loads(sent).numpy(), OLD["b"])
    server.url(data=saved(NEW))
    with pytest.raises(ptfmt.CorruptError, match="changed or replaced"):
        pickle.loads(sent)[0]
