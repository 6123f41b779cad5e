"""Real checkpoints: from public repositories, and from each of several torch releases.

What they should hold was recorded with torch, in the `expected.json` beside them.
"""

import hashlib
import io
import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import ptfmt

pytestmark = pytest.mark.corpus

ROOT = Path(os.environ.get("PTFMT_CORPUS", "absent"))


def expectations(folder):
    path = ROOT / folder / "expected.json"
    return json.loads(path.read_text()) if path.exists() else {}


PUBLIC = expectations("public")
RELEASES = {
    f"{folder.name}/{name}": tensors
    for folder in sorted(ROOT.glob("releases/*"))
    for name, tensors in expectations(f"releases/{folder.name}").items()
}


# This file is two saves in a row, of which torch.load gives only the first.
SEVERAL_SAVES = "e3nn+e3nn/5.torch"


def public(name):
    return ROOT / "public" / name / ("0" if name == SEVERAL_SAVES else "")


def files(condition):
    """Without a corpus there is one case, which the mark then skips."""
    return [name for name, entry in PUBLIC.items() if condition(entry)] or [None]


def bits(tensor):
    """The little-endian bytes in C order, with any conj or neg flag applied."""
    if isinstance(tensor, ptfmt.Tensor) and ptfmt.DType(tensor.torch_dtype).kind == "packed":
        return tensor.raw().tobytes()
    return np.asarray(tensor).tobytes()


def digest(tensor):
    dtype = tensor.torch_dtype if isinstance(tensor, ptfmt.Tensor) else tensor.dtype.name
    shape = "x".join(map(str, tensor.shape))
    return f"{dtype}:{shape}:{hashlib.sha256(bits(tensor)).hexdigest()[:12]}"


def dense_digests(checkpoint):
    return {digest(t) for t in checkpoint.values() if isinstance(t, ptfmt.Tensor)}


OPAQUE_PARTS = [
    getattr(ptfmt.Opaque, name) for name in ("args", "state", "list_items", "dict_items")
]


def arrays_in(tree):
    """Every array that `load` gave, found through public attributes alone."""
    waiting, seen = [tree], {}
    while waiting:
        node = waiting.pop()
        if id(node) in seen:
            continue
        seen[id(node)] = node
        if isinstance(node, (np.ndarray, ptfmt.Tensor)):
            yield node
        elif isinstance(node, dict):
            waiting += [*node, *node.values()]
        elif isinstance(node, (list, tuple, set, frozenset)):
            waiting += node
        elif isinstance(node, ptfmt.Opaque):
            waiting += [part(node) for part in OPAQUE_PARTS]


def test_the_corpus_is_whole():
    assert len(PUBLIC) >= 110
    assert len({name.split("/")[0] for name in RELEASES}) >= 8


@pytest.mark.parametrize("name", files(lambda entry: entry["tensors"] is not None))
def test_public_file_has_every_digest(name):
    path, expected = public(name), set(PUBLIC[name]["tensors"])
    with ptfmt.open(path) as checkpoint:
        assert checkpoint.format == PUBLIC[name]["format"]
        assert dense_digests(checkpoint) == expected
    for mmap in (False, True):
        assert set(map(digest, arrays_in(ptfmt.load(path, mmap=mmap)))) >= expected


@pytest.mark.parametrize("name", files(lambda entry: entry["tensors"] is None))
def test_public_file_that_torch_could_not_digest_opens(name):
    path = public(name)
    if PUBLIC[name]["format"] == "wrapper zip":
        with pytest.raises(ptfmt.Error, match=r"policy\.pth"):  # there are several to choose from
            ptfmt.open(path)
        return
    with ptfmt.open(path) as checkpoint:
        assert len(checkpoint) > 0
        assert all(np.isfinite(tensor.numpy()).all() for tensor in checkpoint.values())


@pytest.mark.parametrize("name", files(lambda entry: entry["torch_weights_only"]))
def test_weights_only_takes_what_torch_takes(name):
    with ptfmt.open(public(name), weights_only=True) as checkpoint:
        assert checkpoint.foreign_globals == []


@pytest.mark.parametrize("name", files(lambda entry: entry["format"] in ("zip", "legacy", "tar")))
def test_public_file_can_be_saved_again_with_its_foreign_names(name):
    copy = io.BytesIO()
    with ptfmt.open(public(name)) as original:
        ptfmt.save(original.tree, copy, allow_globals=original.foreign_globals)
        with ptfmt.open(copy.getvalue()) as again:
            assert again.foreign_globals == original.foreign_globals
            for key, tensor in original.items():
                assert digest(again[key]) == digest(tensor)


def assert_same_in_torch(torch, ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        octets = [t.detach().reshape(-1).contiguous().view(torch.uint8) for t in (ours, theirs)]
        assert torch.equal(*octets)
    elif isinstance(theirs, dict):
        assert type(ours) is type(theirs)
        assert_same_in_torch(torch, list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, (list, tuple)):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same_in_torch(torch, *pair)
    else:
        assert repr(ours) == repr(theirs)


@pytest.mark.torch
@pytest.mark.parametrize("name", files(lambda e: e["torch_weights_only"] and e["format"] == "zip"))
def test_torch_loads_what_ptfmt_saved_again(torch, name):
    def load(file):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols other than 2
            return torch.load(file, map_location="cpu", weights_only=True)

    path = public(name)
    with ptfmt.open(path) as checkpoint:
        for tree in (checkpoint.tree, ptfmt.load(path)):
            copy = io.BytesIO()
            ptfmt.save(tree, copy)
            assert_same_in_torch(torch, load(io.BytesIO(copy.getvalue())), load(path))


def named_part(checkpoint, name):
    """`q.scales` is the scales of the tensor `q`, if there is no tensor of that name."""
    if name in checkpoint:
        return checkpoint[name]
    owner, _, part = name.rpartition(".")
    tensor = checkpoint[owner]
    if isinstance(tensor, ptfmt.QuantizedTensor) and part == "values":
        return tensor.int_repr()
    if isinstance(tensor, ptfmt.NestedTensor) and part == "values":
        return tensor.buffer
    return getattr(tensor, {"scales": "scale", "zero_points": "zero_point"}.get(part, part))


@pytest.mark.parametrize("name", list(RELEASES) or [None])
def test_release_file_has_every_named_tensor(name):
    is_skeleton = name.endswith("skeleton.pt")
    with ptfmt.open(ROOT / "releases" / name, assume_complete=is_skeleton) as checkpoint:
        for key, expected in RELEASES[name].items():
            tensor = named_part(checkpoint, key)
            dtype = tensor.torch_dtype if isinstance(tensor, ptfmt.Tensor) else tensor.dtype.name
            assert (dtype, list(tensor.shape)) == (expected["dtype"], expected["shape"]), key
            if expected["sha256"] is None:
                assert tensor.device == "meta"
            elif is_skeleton:  # Its hashes are of the tensors that it was made from.
                assert not any(bits(tensor))
            else:
                assert hashlib.sha256(bits(tensor)).hexdigest() == expected["sha256"], key


@pytest.mark.parametrize("name", [name for name in RELEASES if name.endswith(".pt2")] or [None])
def test_release_export_has_its_dynamic_batch(name):
    with ptfmt.open(ROOT / "releases" / name) as checkpoint:
        (axes,) = checkpoint.details["dynamic_dimensions"].values()
    assert {axis: (found["min"], found["max"]) for axis, found in axes.items()} == {0: (2, 64)}
