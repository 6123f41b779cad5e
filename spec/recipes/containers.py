"""The same few tensors in every wrapping: skeletons, other zips, and the formats before zip."""

import io
import pickle
import pickletools
import struct
import tarfile
import zipfile

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.serialization import config

from .kinds import PATTERN
from .tensors import sample
from .tools import (
    derived,
    filled,
    from_bytes,
    on_device,
    patched,
    payload_offset,
    ramp,
    records_of,
    replaced,
    respelled,
    rewritten,
    save,
    saved,
    storage_of,
    text,
    with_options,
    without,
    zipped,
)

# A tool that moves records must drop these: the first is a promise about where records lie.
LAYOUT_RECORDS = ".format_version", ".storage_alignment"


def model():
    return {"w": ramp(2, 3), "b": ramp(2, dtype=torch.int64, start=7)}


def loose_records():
    return without(records_of(save(model())), *LAYOUT_RECORDS)


def save_skeleton(tree, **options):
    with torch.serialization.skip_data(**options):
        return save(tree)


def skeleton():
    def zeros():
        return {name: torch.zeros_like(tensor) for name, tensor in model().items()}

    data = save_skeleton(model())
    yield with_options("unfilled", "Reserved space reads as zeros.", data, zeros())
    base = torch.zeros(3, 4)
    blanks = {
        "state_dict": ("A module's state.", {"m": nn.BatchNorm1d(2).state_dict(), "epoch": 3}),
        "views": ("Views reserve one storage.", {"a": base, "b": base[1:].t()}),
        "parameter": ("A Parameter.", {"x": nn.Parameter(torch.zeros(2))}),
        "untyped": ("The v3 form.", {"x": torch.zeros(3, dtype=torch.float8_e4m3fn)}),
        "empty": ("Nothing to reserve for one.", {"a": torch.zeros(0), "b": torch.zeros(2)}),
    }
    for tensor in blanks["state_dict"][1]["m"].values():
        tensor.zero_()
    for name, (about, tree) in blanks.items():
        yield with_options(name, about, save_skeleton(tree), tree)
    with config.patch({"save.storage_alignment": 512}):
        yield with_options("alignment_512", "Sector-aligned.", save_skeleton(model()), zeros())
    with FakeTensorMode():
        fakes = {"a": torch.empty(2, 3), "b": torch.empty(2, device="cuda:0")}
    fake = save_skeleton(fakes, materialize_fake_tensors=True)
    meaning = {"a": torch.zeros(2, 3), "b": on_device(torch.zeros(2), "cuda:0")}
    yield with_options("fake_tensors", "Made from FakeTensors.", fake, meaning)
    full = records_of(save(model()))
    data = patched(data, payload_offset(data, "data/0"), full["data/0"])
    yield derived("half_filled", "One storage is filled.", data, zeros() | {"w": model()["w"]})
    data = patched(data, payload_offset(data, "data/1"), full["data/1"])
    yield derived("filled", "Filled but not sealed: the CRCs are still 0.", data, model())


def sparse_skeleton():
    """It is in the sparse tier, so that claiming skeletons takes no sparse tensors."""
    data = save_skeleton({"x": torch.eye(2).to_sparse()})
    indices = torch.zeros(2, 2, dtype=torch.int64)
    blank = {"x": torch.sparse_coo_tensor(indices, torch.zeros(2), (2, 2), is_coalesced=True)}
    about = "Flagged as coalesced, though its indices are all zero."
    yield with_options("coo_skeleton", about, data, blank)


def containers():
    yield from _options()
    yield from _rezipped()
    yield from _big_endian()
    yield from _legacy()
    yield derived("tar", "The format of torch 0.1.", _tar(), {"x": ramp(2, 3).t()})


def _options():
    for alignment in (1, 24, 512):
        with config.patch({"save.storage_alignment": alignment}):
            about = f"Records aligned to {alignment}."
            yield with_options(f"alignment_{alignment}", about, save(model()), model())
    with config.patch({"save.compute_crc32": False}):
        yield with_options("no_crc", "Every CRC is 0.", save(model()), model())
    late = save(model(), _disable_byteorder_record=True)
    yield with_options("byteorder_last", "The byteorder record follows version.", late, model())
    for name, signature in (("descriptor", b"PK\x07\x08"), ("end_record", b"PK\x05\x06")):
        tree = {"x": from_bytes(signature + bytes(range(1, 21)), torch.uint8)}
        yield saved(f"payload_like_{name}", "Data that begins with a zip signature.", tree)
    inner = {"x": from_bytes(save({"x": ramp(2)}), torch.uint8)}
    yield saved("payload_is_checkpoint", "A whole archive as a tensor's bytes.", inner)


def _rezipped():
    data, records = save(model()), loose_records()
    old = without(records, "byteorder", ".data/serialization_id")
    moved = {name.replace("version", ".data/version"): value for name, value in records.items()}
    addresses = {"0": "94371840", "1": "94370048"}
    named = {f"data/{new}": records[f"data/{key}"] for key, new in addresses.items()}
    named |= without(old, "data/0", "data/1")
    for key, new in addresses.items():
        named["data.pkl"] = replaced(named["data.pkl"], text(key), text(new))
    worded = {name.replace("data/0", "data/weight"): payload for name, payload in old.items()}
    worded["data.pkl"] = replaced(worded["data.pkl"], text("0"), text("weight"))
    swapped = {"data/0": records["data/1"], "data/1": records["data/0"]}
    crossed = respelled(respelled(data, text("0"), text("x")), text("1"), text("0"))
    crossed = without(records_of(respelled(crossed, text("x"), text("1"))), *LAYOUT_RECORDS)
    variants = {
        "stored": ("No padding, descriptors or zip64 tail.", zipped(records)),
        "stale_format_version": ("Its promise of layout is false.", zipped(records_of(data))),
        "deflated": ("Every record is compressed.", zipped(records, method=zipfile.ZIP_DEFLATED)),
        "reversed": ("The pickle comes last.", zipped(reversed(records.items()))),
        "folder_entries": ("As zip -r makes.", zipped({"": b"", "data/": b""} | records)),
        "extra_record": ("A record that nothing names.", zipped(records | {"notes.txt": b"hi"})),
        "extra_fields": ("A time in every header.", zipped(records, extra=b"UT\5\0\1\0\0\0\0")),
        "comment": ("An archive comment.", zipped(records, comment=b"a comment")),
        "trailing_bytes": ("Bytes after the end record.", data + b"\n" * 100),
        "text_keys": ("A key is any string.", zipped(worded)),
        "prefix_other": ("The top folder has any name.", zipped(records, prefix="my model.v2/")),
        "prefix_unicode": ("A top folder beyond ASCII.", zipped(records, prefix="модель/")),
        "prefix_data": ("A top folder called data.", zipped(records, prefix="data/")),
        "upper_case": ("Names ignore case.", zipped({n.upper(): v for n, v in records.items()})),
        "required_records_only": ("As torch 1.13 writes.", zipped(old)),
        "version_in_data_folder": ("The other place for version.", zipped(moved)),
        "address_keys": ("Keys are addresses, as in torch 1.6.", zipped(named)),
        "keys_out_of_order": ("Key 1 is used first.", zipped(crossed | swapped)),
        "foreign_id": ("Any id will do.", zipped(records | {".data/serialization_id": b"0" * 40})),
    }
    for name, (about, variant) in variants.items():
        yield derived(name, about, variant, model())
    # torch looks for the end record in steps of 4 KiB, and fails if one passes the file's start.
    longer = {"x": ramp(1100)}
    padded = save(longer) + b"\n" * 65_535
    yield derived("trailing_bytes_most", "As many as may follow the end record.", padded, longer)


def _big_endian():
    def swap(tensor, width):
        raw = records_of(data := save({"x": tensor}))["data/0"]
        words = (raw[start : start + width][::-1] for start in range(0, len(raw), width))
        return rewritten(data, {"byteorder": b"big", "data/0": b"".join(words)})

    widths = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "int16": 2}
    widths |= {"uint8": 1, "complex128": 8, "complex64": 4, "uint32": 4, "complex32": 2}
    for name, width in widths.items():
        about = f"From a big-endian host: swap each {width} bytes."
        yield derived(f"big_endian_{name}", about, swap(sample(name), width), {"x": sample(name)})
    part = ramp(3, 4)[1:, 1::2]
    yield derived("big_endian_view", "Swapped and strided.", swap(part, 4), {"x": part})


def legacy_pickles(data):
    """The five pickles of a legacy stream, and the bytes after them."""
    file, parts = io.BytesIO(data), []
    for _ in range(5):
        start = file.tell()
        for _ in pickletools.genops(file):
            pass
        parts.append(data[start : file.tell()])
    return parts, file.read()


def save_legacy(tree):
    """torch's legacy stream, with fixed keys in place of memory addresses."""
    parts, rest = legacy_pickles(save(tree, _use_new_zipfile_serialization=False))
    sizes = {}

    class Reader(pickle.Unpickler):
        def persistent_load(self, identifier):
            _, cls, key, _, count, _ = identifier
            sizes.setdefault(key, 8 + count * cls.dtype.itemsize)
            return cls(count)

    Reader(io.BytesIO(parts[3])).load()
    file = io.BytesIO(rest)
    sections = {key: file.read(sizes[key]) for key in pickle.loads(parts[4])}
    # Descending, so that the order of the data is not the order of first use.
    fixed = {key: str(94371840 - 64 * index) for index, key in enumerate(sizes)}
    for key, new in fixed.items():
        parts[3] = replaced(parts[3], text(key), text(new))
    parts[4] = pickle.dumps(sorted(fixed.values()), 2)
    return b"".join(parts) + b"".join(sections[key] for key in sorted(fixed, key=fixed.get))


def _legacy():
    grid = ramp(3, 4)
    trees = {
        "legacy": ("The stream of torch 0.1.12 to 1.5.", model()),
        "legacy_state_dict": ("With _metadata.", filled(nn.Linear(2, 2)).state_dict()),
        "legacy_views": ("Shared and strided.", {"a": grid, "b": grid[1:].t()}),
        "legacy_widths": ("Counts are elements.", {n: sample(n) for n in ("int8", "float64")}),
        "legacy_empty": ("A count of 0.", {"a": torch.empty(0), "b": ramp(2)}),
        "legacy_no_tensors": ("An empty list of keys.", {"epoch": 3}),
        "legacy_cuda": ("A device tag.", {"x": on_device(ramp(2), "cuda:0")}),
        "legacy_sparse": ("A sparse tensor.", {"x": PATTERN.to_sparse()}),
    }
    for name, (about, tree) in trees.items():
        yield derived(name, about, save_legacy(tree), tree)
    trailing = save_legacy(model()) + b"more"
    yield derived("legacy_trailing_bytes", "Bytes after the last storage.", trailing, model())


def _tar():
    def pickles(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    tensor = ramp(2, 3).t()
    data = struct.pack("<q", 6) + bytes(storage_of(tensor).untyped().tolist())
    members = {
        "sys_info": pickles({"protocol_version": 1000, "little_endian": True}),
        "pickle": b"\x80\x02}" + text("x") + text("2") + b"Qs.",
        "tensors": pickles(1, (2, 1, torch.FloatTensor))
        + struct.pack("<i4x5q", 2, *tensor.shape, *tensor.stride(), 0),
        "storages": pickles(1, (1, "cpu", torch.FloatStorage)) + data + pickles([]),
    }
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, payload in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(payload)
            archive.addfile(member, io.BytesIO(payload))
    return file.getvalue()
