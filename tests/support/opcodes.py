"""Pickles put together from raw opcodes, for hostile files. Nothing here uses ptfmt."""

import io
import pickle
import struct

from .archives import zipped

CANARY = "ptfmt_canary"
"""The only foreign module that hostile files name. Tests put a harmless one on the path."""


def value(plain):
    """The opcodes that push a plain value, with no use of the memo."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 3)
    pickler.fast = True
    pickler.dump(plain)
    return file.getvalue()[2:-1]


def name(dotted):
    module, _, qualname = dotted.rpartition(".")
    return f"c{module}\n{qualname}\n".encode()


def tuple_of(*items):
    """Items that are bytes are opcodes already."""
    return b"(" + b"".join(i if type(i) is bytes else value(i) for i in items) + b"t"


def call(dotted, *args):
    return name(dotted) + tuple_of(*args) + b"R"


def put(index):
    return b"q" + bytes([index]) if index < 256 else b"r" + struct.pack("<I", index)


def get(index):
    return b"h" + bytes([index]) if index < 256 else b"j" + struct.pack("<I", index)


def keep(*items):
    """Put the items in the memo, from index 0, and leave nothing on the stack."""
    return b"".join(item + put(index) + b"0" for index, item in enumerate(items))


HOOKS = call("collections.OrderedDict")


def storage(count=6, key="0", kind="Float"):
    return tuple_of("storage", name(f"torch.{kind}Storage"), key, "cpu", count) + b"Q"


def dense(shape=(6,), stride=(1,), offset=0, on=None, *signs):
    rebuild = "torch._utils._rebuild_tensor_v2"
    return call(rebuild, on or storage(), offset, shape, stride, False, HOOKS, *signs)


def table(**members):
    return b"}(" + b"".join(value(key) + member for key, member in members.items()) + b"u"


def whole(body, protocol=2):
    return b"\x80" + bytes([protocol]) + body + b"."


SIX_FLOATS = struct.pack("<6f", 0, 1, 2, 3, 4, 5)


def records_of(pickled, *storages):
    data = {f"archive/data/{key}": data for key, data in enumerate(storages or [SIX_FLOATS])}
    return {"archive/data.pkl": pickled, **data, "archive/version": b"3\n"}


def checkpoint(body, *storages):
    """A zip file around opcodes. Storage "0" is six floats unless others are given."""
    return zipped(records_of(whole(body), *storages))


LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LEGACY_HEAD = b"".join(whole(value(part)) for part in (LEGACY_MAGIC, 1001, {"little_endian": True}))


def legacy(body):
    """A legacy stream, with no storages, around opcodes."""
    return LEGACY_HEAD + whole(body) + whole(b"]")


LOAD_FROM_BYTES = "torch.storage._load_from_bytes"


def legacy_storage():
    """What `LOAD_FROM_BYTES` is given: a legacy stream of one storage."""
    identity = tuple_of("storage", name("torch.FloatStorage"), "0", "cpu", 6, None) + b"Q"
    return LEGACY_HEAD + whole(identity) + whole(value(["0"])) + struct.pack("<q", 6) + SIX_FLOATS
