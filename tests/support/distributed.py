"""Distributed checkpoints, spelled by hand."""

import itertools

from .arrays import ramp
from .pickles import Code, built, call, dumps, name, new, record
from .saving import saved

KINDS = "torch.distributed.checkpoint.metadata"


def grid(array, *cuts):
    """The chunks of `array` by their offsets, given where each axis is cut."""
    edges = [[0, *inner, size] for inner, size in zip(cuts, array.shape, strict=True)]
    boxes = itertools.product(*(itertools.pairwise(axis) for axis in edges))
    return {
        tuple(a for a, _ in box): array[(*(slice(*side) for side in box), ...)] for box in boxes
    }


def files(shape, chunks, dtype="float32", path=("w",), file="__{}_0.distcp", **location):
    """A folder with one tensor, each of whose chunks is in a file of its own."""
    key, found, places, listed = ".".join(map(str, path)), {}, {}, []
    for rank, (offsets, chunk) in enumerate(chunks.items()):
        data = found[f"__{rank}_0.distcp"] = b"pad" + saved(chunk)
        where = {"relative_path": file.format(rank), "offset": 3, "length": len(data) - 3}
        index = record(f"{KINDS}.MetadataIndex", fqn=key, offset=call("torch.Size", offsets))
        places[Code(index)] = record(f"{KINDS}._StorageInfo", **where | location)
        listed.append(record(f"{KINDS}.ChunkStorageMetadata", offsets=offsets, sizes=chunk.shape))
    properties = built(new(f"{KINDS}.TensorProperties"), (name(f"torch.{dtype}"), None, False))
    entry = record(
        f"{KINDS}.TensorStorageMetadata", properties=properties, size=shape, chunks=listed
    )
    fields = {"state_dict_metadata": {key: entry}, "storage_data": places}
    return found | {
        ".metadata": dumps(record(f"{KINDS}.Metadata", **fields, planner_data={key: path}))
    }


WHOLE = ramp(4, 6)


QUARTERS = grid(WHOLE, [1], [4])
