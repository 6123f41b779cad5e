"""The folders of `torch.distributed.checkpoint`.

`.metadata` is a pickle that says how each tensor was cut into chunks, and where in the `.distcp`
files each chunk and each other value lies. Every one of those is a whole checkpoint, unless
safetensors was chosen as the format: then all the chunks in a file share one, at its end.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .._containers.bundle import Bundle
from .._containers.downloads import cut_short, refuse_pointer
from .._dtypes import DType
from .._errors import CorruptError, Error, NotACheckpointError, UnsupportedError
from .._io.source import Window
from .._limits import Budget, Steps
from .._opaque import Opaque
from .._pickling.globals.family import ITEM_COST
from .._pickling.read.context import Context
from .._pickling.read.unpickler import unpickle
from .._storage.view import Shape, View, checked_counts, contiguous_view
from .._text import quote, quote_all
from .._zip.records import END_SIGNATURE
from .ranks.agreement import name_at_rank, refuse_disagreement, versions_of
from .ranks.assembler import Piece, assemble
from .ranks.files import (
    add_values,
    check_last_ranks,
    check_present,
    path_of_member,
    read_rank,
    refuse_uncounted,
)
from .reading import Contents, Reading

_T = TypeVar("_T")
_METADATA = ".metadata"
_COMPANIONS = ("common.pt", "meta.pt")  # Megatron and Lightning keep what is not sharded in these.
_MAX_LIST_LENGTH = 1 << 20


class _Extent(NamedTuple):
    file: str
    offset: int
    length: int


@dataclass
class _Metadata:
    """What the metadata says. Ranks that saved without talking to each other wrote one each."""

    views: dict[str, View | None] = field(default_factory=dict)  # None for other values
    # Offsets are keys as text, whose hashes a file cannot choose.
    chunks: dict[str, dict[str, tuple[Shape, Shape]]] = field(default_factory=dict)
    locations: dict[tuple[str, str], _Extent] = field(default_factory=dict)
    paths: dict[str, Any] = field(default_factory=dict)
    shared: dict[tuple[str, int], Any] = field(default_factory=dict)  # by file and offset
    nbytes: int = 0  # of all its chunks

    def location(self, name: str, offsets: Shape | None = None) -> _Extent:
        if (name, str(offsets)) not in self.locations:
            raise CorruptError("the metadata does not say where all of it is stored")
        return self.locations[name, str(offsets)]


def read_distributed(bundle: Bundle, reading: Reading) -> Contents:
    if not bundle.remote:  # Listing would take requests. The budget grows with the files' size.
        bundle.expect(_matching(bundle, r"[^/]+\.distcp"))
    ranks = {rank: _read_index(bundle, name, reading) for rank, name in _indexes(bundle).items()}
    # torch stores every element, but a chunk could repeat its own bytes or another's.
    repeated = sum(index.nbytes for index in ranks.values()) - _check_files(bundle, ranks.values())
    reading.budget.repeat(max(0, repeated), "assembling the tensors")
    indexes_of: dict[str, dict[int, _Metadata]] = {}
    paths: dict[str, Any] = {}
    for rank, index in ranks.items():
        paths.update(index.paths)
        for name in index.views:
            indexes_of.setdefault(name, {})[rank] = index
    values: dict[str, Any] = {}
    differing = {}
    for name, indexes in indexes_of.items():
        try:
            if _METADATA not in bundle:
                _check_shares(indexes, name, len(ranks))
            versions = _versions(bundle, reading, indexes, name)
        except Error as error:
            raise error.at(tensor=name) from None
        values[name] = next(iter(versions.values()))
        if len(versions) > 1:
            differing[name] = versions
            for rank, version in versions.items():
                own_name = name_at_rank(name, rank)
                if own_name in indexes_of:
                    raise CorruptError(f"the ranks have two values called {quote(own_name)}")
                values[own_name] = version
                paths[own_name] = _path_at_rank(paths.get(name), name, rank)
    refuse_disagreement(differing, reading)
    if _METADATA not in bundle:
        refuse_uncounted(len(ranks), reading)
    tree = _unflatten(values, paths, reading.budget)
    for name in filter(bundle.__contains__, _COMPANIONS):
        rest = read_rank(bundle, name, reading).tree
        add_values(tree, rest if isinstance(rest, dict) else {name.removesuffix(".pt"): rest})
    return Contents(tree, "distributed", remarks=_remarks_on_others(bundle))


def _remarks_on_others(bundle: Bundle) -> list[str]:
    """Other trainers have files of their own beside the parts, which may or may not belong."""
    names = [] if bundle.remote else _matching(bundle, r"[^/.][^/]*\.(pth?|ckpt|safetensors)")
    others = [name for name in names if name not in _COMPANIONS]
    if not others:
        return []
    example = path_of_member(bundle, others[0])
    return [f"not read with the rest: {quote_all(others)}; open each by itself, as in {example}"]


def _indexes(bundle: Bundle) -> dict[int, str]:
    """The files of metadata, by rank."""
    if _METADATA in bundle:
        return {0: _METADATA}
    names = {int(name[2:-9]): name for name in _matching(bundle, r"__\d{1,9}\.metadata")}
    writers = [int(name.split("_")[2]) for name in _matching(bundle, r"__\d{1,9}_\d+\.distcp")]
    check_present(names, range(max([0, *names, *writers]) + 1), " a __N.metadata")
    return dict(sorted(names.items()))


def _read_index(bundle: Bundle, name: str, reading: Reading) -> _Metadata:
    # The classes in it belong to the format, and none reaches the result: they are not foreign.
    context = Context(reading.budget, weights_only=False, lossless=False)
    index = _Metadata()
    try:
        _add(index, unpickle(bundle.read(name, "pickle_bytes"), context)[0], context)
    except Error as error:
        raise error.inside(name) from None
    return index


def _check_shares(indexes: dict[int, _Metadata], name: str, ranks: int) -> None:
    """Ranks that each wrote their own metadata do not say how many they are, but shapes show it."""
    view, *others = (index.views[name] for index in indexes.values())
    if view is None or any(other != view for other in others):
        return
    seen: set[str] = set()  # A replica adds nothing.
    shares = []
    for index in indexes.values():
        chunks = index.chunks[name]
        shares.append(sum(math.prod(sizes) for at, (_, sizes) in chunks.items() if at not in seen))
        seen.update(chunks)
    check_last_ranks(ranks, view.size, shares)


def _versions(
    bundle: Bundle, reading: Reading, indexes: dict[int, _Metadata], name: str
) -> dict[int, Any]:
    """What the ranks have under one name, by rank: one value if they agree, or else all."""
    wholes = {rank: view for rank, index in indexes.items() if (view := index.views[name])}
    if not wholes:
        locations = {rank: index.location(name) for rank, index in indexes.items()}
        values = {rank: _value(bundle, reading, location) for rank, location in locations.items()}
        return versions_of(values, reading.budget)
    if len(wholes) < len(indexes):
        raise CorruptError("only some of the ranks have it as a tensor")
    pieces = []
    for rank, index in indexes.items():
        for offsets, sizes in index.chunks[name].values():
            location = index.location(name, offsets)
            opener = partial(_open_chunk, bundle, reading, location)
            if location.length == math.prod(sizes) * wholes[rank].dtype.itemsize:  # no header
                opener = partial(_open_shared_chunk, bundle, reading, index, location, name)
            pieces.append(Piece(rank, offsets, sizes, opener))
    return assemble(bundle, wholes, pieces, lazy=True)


def _path_at_rank(path: Any, name: str, rank: int) -> tuple[Any, ...]:
    if _path_joins_to(path, name) and type(path[-1]) is str:
        return (*path[:-1], name_at_rank(path[-1], rank))
    return (name_at_rank(name, rank),)


def _matching(bundle: Bundle, pattern: str) -> list[str]:
    return [name for name in bundle.names() if re.fullmatch(pattern, name)]


def _add(index: _Metadata, metadata: Any, context: Context) -> None:
    def counts(owner: Any, key: str) -> Shape:
        found = checked_counts(_fields(owner).get(key), key, context.limits)
        context.budget.work(Steps.CHUNK_SHAPE + 2 * len(found), "reading the metadata")
        return found

    for name, entry in _part(metadata, "state_dict_metadata", dict).items():
        if type(name) is not str:
            raise CorruptError(f"{quote(name)} is not the name of a value")
        view = None
        if "size" in _fields(entry):
            view = contiguous_view(_dtype(entry), counts(entry, "size"), context.limits)
            chunks = index.chunks.setdefault(name, {})
            for chunk in _part(entry, "chunks", list):
                offsets, sizes = counts(chunk, "offsets"), counts(chunk, "sizes")
                if 0 in sizes:
                    continue
                _, known_sizes = chunks.setdefault(str(offsets), (offsets, sizes))
                if known_sizes != sizes:
                    raise CorruptError("two of its chunks begin at one place", tensor=name)
            index.nbytes += view.dtype.itemsize * sum(math.prod(s) for _, s in chunks.values())
        index.views[name] = view
    for key, place in _part(metadata, "storage_data", dict).items():
        transforms = _fields(place).get("transform_descriptors")
        if isinstance(transforms, (list, tuple)) and transforms:
            raise UnsupportedError(
                "it was saved through a stream extension, such as zstd compression",
                advice="load it with torch and save it again without one",
            )
        offsets_or_none = None if _fields(key).get("offset") is None else counts(key, "offset")
        index.locations[_part(key, "fqn", str), str(offsets_or_none)] = _Extent(
            _part(place, "relative_path", str),
            _part(place, "offset", int),
            _part(place, "length", int),
        )
    paths = _fields(metadata).get("planner_data")
    index.paths.update(paths if type(paths) is dict else {})


def _fields(value: Any) -> Any:
    if type(value) is not Opaque:
        raise CorruptError(f"the metadata has {quote(value)} in place of one of torch's records")
    return value._fields()


def _part(owner: Any, key: str, kind: type[_T]) -> _T:
    value = _fields(owner).get(key)
    if not isinstance(value, kind):
        raise CorruptError(f"the metadata has {quote(value)} as {key}, not a {kind.__name__}")
    return value


def _dtype(entry: Any) -> DType:
    match Opaque.state(_part(entry, "properties", Opaque)):
        case (DType() as dtype, *_) | {"dtype": DType() as dtype} if dtype.kind != "quantized":
            return dtype
    raise UnsupportedError("the metadata gives a tensor a dtype that ptfmt cannot assemble")


def _check_files(bundle: Bundle, indexes: Iterable[_Metadata]) -> int:
    """Name every missing file at once, and give the size of all together."""
    files = dict.fromkeys(place.file for index in indexes for place in index.locations.values())
    bundle.inputs.limits.check("shards", len(files), "the number of files")
    missing = [name for name in files if name not in bundle]
    if missing:
        raise CorruptError(
            f"{len(missing):,} of its {len(files):,} files are missing: {quote_all(missing)}. "
            "Each rank writes its own, so gather them into this folder"
        )
    return sum(map(bundle.size, files))


def _window(bundle: Bundle, location: _Extent) -> Window:
    if not 0 <= location.offset < 1 << 63 or not 0 <= location.length < 1 << 63:
        raise CorruptError("the metadata gives it a place that no file has")
    source = bundle.source(location.file)
    end = location.offset + location.length
    if end > source.size:
        refuse_pointer(source)
        raise cut_short(source.size, end, "at least ").at(file=source.name)
    return Window(source, location.offset, location.length)


def _open_chunk(bundle: Bundle, reading: Reading, location: _Extent) -> Any:
    return reading.read_nested(_window(bundle, location))


def _open_shared_chunk(
    bundle: Bundle, reading: Reading, index: _Metadata, location: _Extent, name: str
) -> Any:
    file, offset, _ = location
    with reading.lock:
        if (file, offset) not in index.shared:
            rest = location._replace(length=bundle.size(file) - offset)
            reading.budget.repeat(max(0, rest.length), "reading nested checkpoints")
            index.shared[file, offset] = _open_chunk(bundle, reading, rest)
    tensors = index.shared[file, offset]
    return tensors.get(name) if type(tensors) is dict else None


def _value(bundle: Bundle, reading: Reading, location: _Extent) -> Any:
    window = _window(bundle, location)
    reading.budget.repeat(window.size, "reading nested checkpoints")
    try:
        return reading.read_nested(window)
    except NotACheckpointError:  # a custom planner can store any bytes
        reading.limits.check("pickle_bytes", window.size, "a value")
        data = window.read(0, window.size)
    if data.startswith(END_SIGNATURE, -22) or not data.strip(b"\0"):
        raise CorruptError(
            f"its bytes in {quote(location.file)} are damaged", advice="fetch the file again"
        )
    return data


# Putting values that were saved under dotted names back into the structure they came from


class _Branch(dict[Any, Any]):
    """A level that the paths imply, as distinct from a saved value that happens to be a dict."""


def _unflatten(values: dict[str, Any], paths: dict[str, Any], budget: Budget) -> dict[str, Any]:
    """`paths` has the keys and list indices that each name was joined from.

    Names never change: if the paths do not spell them, or make no tree, the values stay flat.
    """
    root = _Branch()
    branches: list[tuple[_Branch, Any]] = []  # each by its owner and key, owners first
    for name, value in values.items():
        path = paths.get(name, (name,))
        if not _path_joins_to(path, name):
            return values
        node = root
        for key in path[:-1]:
            if key not in node:
                node[key] = _Branch()
                branches.append((node, key))
            node = node[key]
            if type(node) is not _Branch:
                return values
        if path[-1] in node:
            return values
        node[path[-1]] = value
    for owner, key in reversed(branches):
        owner[key] = _finished(owner[key], budget)
    return dict(root)


def _path_joins_to(path: Any, name: str) -> bool:
    """A path can repeat a long key, so it is measured before it is joined."""
    if type(path) not in (tuple, list) or len(path) > len(name) + 1 or not all(map(_is_key, path)):
        return False
    keys = list(map(str, path))
    return sum(map(len, keys)) + len(keys) == len(name) + 1 and ".".join(keys) == name


def _is_key(key: Any) -> bool:
    return type(key) is str or (type(key) is int and 0 <= key < _MAX_LIST_LENGTH)


def _finished(branch: _Branch, budget: Budget) -> dict[Any, Any] | list[Any]:
    """torch turns a dict's keys into strings, so integers are the indices of a list."""
    if set(map(type, branch)) != {int}:
        return dict(branch)
    budget.repeat(ITEM_COST * max(branch), "rebuilding lists")
    return [branch.get(index) for index in range(max(branch) + 1)]
