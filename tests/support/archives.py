"""Packing and unpacking zips, tars and folders. Nothing here uses ptfmt."""

import io
import tarfile
import warnings
import zipfile

from .cases import case


def zipped(records, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a repeated name, which some tests want
        for path, data in records.items() if isinstance(records, dict) else records:
            archive.writestr(zipfile.ZipInfo(path), data, method)
    return file.getvalue()


def unzipped(file):
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        return {path: archive.read(path) for path in archive.namelist()}


def zipped_by_hand(entries):
    """A zip from (name, method, payload, claimed size, CRC), which need not agree."""
    body = directory = b""
    for name, method, payload, size, crc in entries:
        numbers = ((20, 2), (0, 2), (method, 2), (0, 4), (crc, 4), (len(payload), 4), (size, 4))
        shared = _packed(*numbers, (len(name), 2), (0, 2))
        directory += b"PK\1\2\0\0" + shared + bytes(10) + _packed((len(body), 4)) + name.encode()
        body += b"PK\3\4" + shared + name.encode() + payload
    counts = _packed((len(entries), 2), (len(entries), 2), (len(directory), 4), (len(body), 4))
    return body + directory + b"PK\5\6" + bytes(4) + counts + bytes(2)


def _packed(*numbers):
    return b"".join(value.to_bytes(width, "little") for value, width in numbers)


def tarred(members, **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def untarred(file):
    with tarfile.open(fileobj=io.BytesIO(file)) as archive:
        return {
            entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()
        }


def unzip(members, folder):
    for name, data in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def put(folder, data, name="model.pt"):
    return unzip({name: data}, folder) / name


def edit_pickle(file, change):
    """The same archive, with `change` applied to the bytes of its pickles."""
    records = unzipped(file)
    for name, data in records.items():
        if name.endswith(".pkl"):
            records[name] = change(data)
    return zipped(records)


def with_pickle(pickled, path=None):
    """The archive at `path`, or else one with no storages, with another pickle."""
    path = path or case("values/none")
    return edit_pickle(path.read_bytes(), lambda _: pickled)
