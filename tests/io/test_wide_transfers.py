"""Many requests at once: which are made, how many, and what is left when one goes wrong."""

import io
import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from ptfmt._cli import main
from ptfmt._io.tasks import sleep
from tests.support.arrays import many_tensors, random_array, same_bits
from tests.support.http_server import Answer, ranged
from tests.support.memory import traced
from tests.support.model import sharded
from tests.support.safetensors_files import as_safetensors
from tests.support.saving import saved

MiB = 1 << 20
PATIENCE = 10  # seconds; nothing waits so long unless a test fails
SIZES = [9, 300_000, 70, MiB, 5 * MiB, 300_000, 9, 13 * MiB, *[2 * MiB + 4] * 6, 70]


@pytest.fixture(scope="module")
def model():
    values = np.arange(4 * MiB, dtype=np.uint32).view(np.uint8)
    arrays = {f"w{n}": values[n * 1000 :][:size].copy() for n, size in enumerate(SIZES)}
    return arrays, saved(arrays, name="model")


@pytest.fixture
def server(server):
    server.validators = lambda data: {"ETag": '"1"'}  # A CRC for each request would be slow.
    return server


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not our_threads()


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ptfmt")]


def same(found, arrays):
    return list(found) == list(arrays) and all(same_bits(found[k], arrays[k]) for k in arrays)


def start_of(handler):
    return int(handler.headers["Range"].removeprefix("bytes=").partition("-")[0])


def length_of(handler):
    first, last = handler.headers["Range"].removeprefix("bytes=").split("-")
    return int(last) + 1 - int(first)


def gather(server, count, *, when=lambda h: start_of(h) > 6 * MiB and length_of(h) > 3 * MiB):
    """Hold back long replies until `count` are asked for at once. The event says that they were."""
    waiting, met, over = [], threading.Event(), threading.Event()

    def hook(handler):
        if when(handler) and not over.is_set():
            waiting.append(handler)
            if len(waiting) >= count:
                met.set()
            met.wait(PATIENCE)
            over.set()

    server.hook = hook
    return met


def in_order(url):
    with ptfmt.open(url) as ck:
        return {name: tensor.numpy() for name, tensor in ck.items()}


def saved_to_a_stream(url):
    with ptfmt.open(url) as ck:
        return saved(ck.tree, name="model")


def converted(url, folder):
    ptfmt.convert(url, folder / "out.safetensors")
    return ptfmt.load(folder / "out.safetensors")


WORK = {
    "load": lambda url, arrays, data, tmp: same(ptfmt.load(url), arrays),
    "in order": lambda url, arrays, data, tmp: same(in_order(url), arrays),
    "convert": lambda url, arrays, data, tmp: same(dict(converted(url, tmp)), arrays),
    "to a stream": lambda url, arrays, data, tmp: saved_to_a_stream(url) == data,
    "verify": lambda url, arrays, data, tmp: ptfmt.verify(url).verified == list(arrays),
    "stats": lambda url, arrays, data, tmp: main(["stats", url]) == 0,
    "diff": lambda url, arrays, data, tmp: ptfmt.diff(url, data).same,
    "diff, second": lambda url, arrays, data, tmp: ptfmt.diff(data, url).same,
}


@pytest.mark.parametrize("work", WORK)
def test_bulk_reads_are_wide_and_fetch_each_byte_once(server, model, tmp_path, work):
    met = gather(server, 3)
    assert WORK[work](server.url(data=model[1]), *model, tmp_path) and met.is_set()
    count, sent = server.drain()
    assert count <= 5 + len(model[1]) // (4 * MiB) and sent < len(model[1]) + 100_000


@pytest.mark.parametrize("work", ["load", "in order", "verify", "diff"])
def test_small_tensors_share_requests(server, tmp_path, work):
    arrays = {f"w{n}": np.full(200, n, np.float32) for n in range(1500)}
    data = saved(arrays)
    assert WORK[work](server.url(data=data), arrays, data, tmp_path)
    assert server.drain()[0] <= 8


def test_so_do_the_arrays_of_an_npz(server):
    arrays, file = many_tensors(300), io.BytesIO()
    np.savez(file, **{name: np.resize(array, 500) for name, array in arrays.items()})
    with ptfmt.open(server.url(data=file.getvalue())) as ck:
        server.drain()
        saved(ck.tree)
        assert server.drain()[0] <= 3


def test_diff_follows_each_side_in_the_order_of_its_pairs(server, model):
    backwards = as_safetensors(dict(reversed(model[0].items())))
    met = gather(server, 3, when=lambda h: "b" in h.path and length_of(h) > MiB)
    assert ptfmt.diff(server.url("a", model[1]), server.url("b", backwards)).same and met.is_set()
    assert server.drain()[1] < 2.05 * len(model[1])


def test_what_is_assembled_reaches_a_stream_in_order(server, model):
    def joined(ck):
        return {name: lazy.concatenate([ck[name], ck["w0"]]) for name in ck}

    met = gather(server, 3)
    with ptfmt.open(server.url(data=as_safetensors(model[0]))) as ck:
        written = saved(joined(ck))
    expected = {name: np.concatenate([a, model[0]["w0"]]) for name, a in model[0].items()}
    assert written == saved(expected) and met.is_set()


@pytest.mark.parametrize("names", [["w4"], ["w7"], ["w3", "w4"], ["w9", "w3", "w11", "w8"]])
def test_tensors_out_of_order_are_fetched_alone_with_their_headers(server, model, names):
    with ptfmt.open(server.url(data=model[1])) as ck:
        for name in names:
            server.drain()
            assert same_bits(ck[name].numpy(), model[0][name]) and not our_threads()
            count, sent = server.drain()
            assert count == 1 + ck[name].nbytes // (4 * MiB) and sent < ck[name].nbytes + 256


def test_unchecked_slices_in_a_row_fetch_only_themselves(server, model):
    with ptfmt.open(server.url(data=as_safetensors(model[0])), verify=False) as ck:
        server.drain()
        for start in range(0, 5000, 1000):
            assert same_bits(ck["w7"][start : start + 1000], model[0]["w7"][start : start + 1000])
        assert server.drain() == (5, 5000)


def test_the_rows_of_a_checked_tensor_are_read_ahead(server):
    array = random_array((500, 1000), "uint8")
    with ptfmt.open(server.url(data=saved({"w": array}))) as ck:
        assert same_bits(np.stack(list(ck["w"])), array) and server.drain()[0] < 10


def test_reading_ahead_is_bounded(server, model, monkeypatch):
    monkeypatch.setenv("PTFMT_REQUESTS", "2")
    with ptfmt.open(server.url(data=model[1])) as ck:
        for name in list(ck)[:5]:
            ck[name].numpy()
    assert server.drain()[1] < sum(SIZES[:5]) + 9 * MiB


def test_memory_is_bounded_by_the_width(server, monkeypatch):
    monkeypatch.setenv("PTFMT_REQUESTS", "2")
    url = server.url(data=memoryview(saved({"w": np.zeros(64 * MiB, np.uint8)})))
    with traced() as memory:
        assert ptfmt.verify(url).ok
    assert memory.peak < 24 * MiB


def test_threads_that_share_a_file_get_their_own_bytes(server, model):
    with ptfmt.open(server.url(data=as_safetensors(model[0]))) as ck, ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda _: {name: ck[name].numpy() for name in ck}, range(3))
        assert all(same(found, model[0]) for found in results)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_does_not_wait_for_what_its_parent_reads_ahead(server, model):
    with ptfmt.open(server.url(data=model[1])) as ck:
        ck["w1"].numpy(), ck["w2"].numpy(), ck["w3"].numpy(), ck["w4"].numpy()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(not same_bits(ck["w7"].numpy(), model[0]["w7"]))
        )
        child.start()
        child.join(PATIENCE)
    assert child.exitcode == 0


def test_shards_are_opened_at_once(server):
    arrays = {name: np.full(20_000, n, np.float32) for n, name in enumerate("abc")}
    server.files.update(sharded(arrays=arrays))
    met = gather(
        server, 2, when=lambda h: length_of(h) > 1 and "0001-" not in h.path and "-of-" in h.path
    )
    assert same(ptfmt.load(server.url("model.safetensors.index.json")), arrays) and met.is_set()


class Crowd:
    """A hook that notes, for each request, how many are there at once."""

    def __init__(self):
        self.now, self.seen, self.lock = 0, [], threading.Lock()

    def __call__(self, handler):
        with self.lock:
            self.now += 1
            self.seen.append(self.now)
        threading.Event().wait(0.01)
        with self.lock:
            self.now -= 1


@pytest.mark.parametrize("work", ["load", "verify"])
def test_the_width_can_be_set(server, model, tmp_path, monkeypatch, work):
    monkeypatch.setenv("PTFMT_REQUESTS", "1")
    server.hook = Crowd()
    assert WORK[work](server.url(data=model[1]), *model, tmp_path) and max(server.hook.seen) == 1


@pytest.mark.parametrize("text", ["0", "-1", "many", "1025"])
def test_a_width_that_makes_no_sense(server, monkeypatch, text):
    monkeypatch.setenv("PTFMT_REQUESTS", text)
    with pytest.raises(ptfmt.UnsupportedError, match="PTFMT_REQUESTS must be from 1 to 1024"):
        ptfmt.open(server.url())


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_gets_fewer_requests(server, model, status):
    with ptfmt.open(server.url(data=model[1])) as ck:
        for _ in range(3):
            server.mishaps = [Answer(status, {}, b"")] * 5
            ck["w1"].numpy()
        server.hook = Crowd()
        assert same_bits(ck["w7"].numpy(), model[0]["w7"])
        assert len(server.hook.seen) == 4 and max(server.hook.seen) <= 2


@pytest.mark.parametrize("work", ["load", "in order", "to a stream", "diff"])
def test_dropped_connections_cost_no_byte(server, model, tmp_path, work):
    def cut_in_half(data, start, stop):
        answer = ranged(data, start, stop)
        kept = len(answer.body) // 2 + 1 if stop - start > 2 * MiB else None
        return Answer(206, answer.headers, answer.body[:kept])

    server.answer = cut_in_half
    assert WORK[work](server.url(data=model[1]), *model, tmp_path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, PermissionError])
@pytest.mark.skipif(sys.platform == "win32", reason="signals a thread")
@pytest.mark.parametrize("stall", ["reply", "body", "pause"])
@pytest.mark.parametrize("work", ["load", "in order", "to a stream", "diff"])
def test_a_failure_does_not_wait_for_a_slow_part(
    server, model, tmp_path, monkeypatch, work, stall, failure
):
    """The later requests stall, and once one has, an early one fails."""
    monkeypatch.setattr(
        "ptfmt._io.http_client.sleep", lambda s: late.append(sleep(s) or s == PATIENCE)
    )
    stalled, over, late = threading.Event(), threading.Event(), []

    def hang(handler):
        if stall == "body":
            start, last = map(int, handler.headers["Range"][6:].split("-"))
            answer = ranged(model[1], start, last + 1)
            handler.send_response(206)
            for pair in {**answer.headers, **server.validators(model[1])}.items():
                handler.send_header(*pair)
            handler.end_headers()
        stalled.set()
        late.append(not over.wait(PATIENCE))
        over.set()

    def hook(handler):
        if (
            over.is_set()
            or length_of(handler) < MiB
            or start_of(handler) + length_of(handler) < 5 * MiB
        ):
            return None
        if start_of(handler) < 5 * MiB:
            stalled.wait(PATIENCE)
            if failure is PermissionError:
                return Answer(403, {}, b"")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if stall == "pause":
            stalled.set()
            return Answer(503, {"Retry-After": PATIENCE}, b"")
        return hang

    server.hook, previous = hook, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(failure):
            WORK[work](server.url(data=model[1]), *model, tmp_path)
    finally:
        over.set()
        signal.signal(signal.SIGINT, previous)
    assert stalled.is_set() and not any(late)


def test_a_failure_ahead_is_raised_only_to_its_own_read_and_is_not_kept(server, model):
    last = model[1].index(model[0]["w7"].tobytes()) + 8 * MiB

    def hook(handler):
        start = start_of(handler)
        return Answer(403, {}, b"") if start <= last < start + length_of(handler) else None

    with ptfmt.open(server.url(data=model[1])) as ck:
        server.hook = hook
        assert all(same_bits(ck[name].numpy(), model[0][name]) for name in list(ck)[:7])
        with pytest.raises(PermissionError):
            ck["w7"].numpy()
        server.hook = None
        assert same_bits(ck["w7"].numpy(), model[0]["w7"])


def test_damage_is_found_in_what_was_read_ahead(server, model):
    data = bytearray(model[1])
    data[model[1].index(model[0]["w7"].tobytes()) + 9 * MiB] ^= 1
    url = server.url(data=bytes(data))
    for read in (ptfmt.load, in_order, saved_to_a_stream):
        with pytest.raises(ptfmt.CorruptError, match="CRC"):
            read(url)
    assert [problem.tensor for problem in ptfmt.verify(url).problems] == ["w7"]
