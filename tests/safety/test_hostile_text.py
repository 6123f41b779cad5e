"""Text from a file stays text, in a repr, a message, a page and a terminal."""

import pytest

import ptfmt
from ptfmt._cli import main
from tests.support.archives import zipped
from tests.support.opcodes import (
    CANARY,
    SIX_FLOATS,
    call,
    checkpoint,
    dense,
    name,
    storage,
    tuple_of,
    value,
)
from tests.support.samples import SAMPLES, STATE, index_of, npy

TEXT = "a\x1b[31m\n\r\x07\x9b\u202e\u2028<b>[red]z"
SURROGATE = TEXT + "\udc80"
UNSAFE = "\x1b\r\x07\x9b\u202e\u2028\udc80"


def named(text):
    return value(CANARY + text) + value(text) + b"\x93"


def keyed(text, member):
    return b"}" + value(text) + member + b"s"


def on_device(text):
    return dense(on=tuple_of("storage", name("torch.FloatStorage"), "0", text, 6) + b"Q")


LOADING = {
    "key": checkpoint(keyed(SURROGATE, dense())),
    "value": checkpoint(keyed("text", value(SURROGATE))),
    "global": checkpoint(named(SURROGATE) + value((SURROGATE,)) + b"R"),
    "field": checkpoint(named("") + b")R" + keyed(SURROGATE, dense()) + b"b"),
    "device": checkpoint(keyed("w", on_device(SURROGATE))),
    "array": zipped({f"{TEXT}.npy": npy(STATE["w"])}),
    "long_key": checkpoint(keyed("x" * 100_000, dense())),
}
FAILING = {
    "bad_tensor": checkpoint(keyed(SURROGATE, dense((7,)))),
    "storage_key": checkpoint(storage(key=SURROGATE)),
    "bad_call": checkpoint(named(SURROGATE) + b"NR"),
    "layout": checkpoint(call("torch.serialization._get_layout", SURROGATE)),
    "bad_crc": checkpoint(keyed(SURROGATE, dense())).replace(SIX_FLOATS, bytes(24)),
    "record": zipped({TEXT: b""}),
    "repeated_record": zipped([(TEXT, b"")] * 2),
    "member": zipped({f"{TEXT}.pt": b"not a checkpoint"}),
    "candidates": zipped({f"{TEXT}.pt": SAMPLES["zip"], "b.pt": SAMPLES["zip"]}),
    "shard": zipped({"a.index.json": index_of(**{SURROGATE: SURROGATE})}),
    "page": f"<html><title>{TEXT}</title>".encode(),
    "long_name": checkpoint(keyed("x" * 100_000, dense((7,)))),
}


@pytest.mark.parametrize("label", LOADING)
def test_reprs(label):
    with ptfmt.open(LOADING[label]) as opened:
        shown = [opened, *opened.values(), *(tensor.storage for tensor in opened.values())]
        for text in map(repr, [*shown, opened.tree]):
            assert text.isprintable()
        page = opened._repr_html_()
    assert "<b>" not in page and not set(UNSAFE) & set(page) and len(page) < 10_000


@pytest.mark.parametrize("label", FAILING)
def test_messages(label):
    with pytest.raises(ptfmt.Error) as caught:
        ptfmt.load(FAILING[label])
    for text in (str(caught.value), repr(caught.value)):
        assert text.isprintable() and len(text) < 2000


@pytest.mark.parametrize("command", ["ls", "info", "show", "verify", "check"])
def test_commands(command, tmp_path, capfd):
    for label, file in {**LOADING, **FAILING}.items():
        (tmp_path / label).write_bytes(file)
        main([command, str(tmp_path / label)])
        output = "".join(capfd.readouterr())
        assert not set(UNSAFE) & set(output), label
        assert "[31m\n" not in output, label
