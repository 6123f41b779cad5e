"""Record a release: small files that it wrote.

Run this once for each release, from the repository's root, and commit the new folder:

    python -m tests.released.record

To record a release that is checked out elsewhere, put it first on the path (Python 3.11 or later):

    PYTHONPATH=path/to/release:. python -P -m tests.released.record

A folder that exists is never replaced, since its worth is that later code did not write it.
"""

import json
import shutil
import tempfile
from pathlib import Path

import ptfmt

from . import recipes
from .releases import HERE, output_of


def checkpoint_tree():
    storage = ptfmt.Storage.from_array(recipes.base())
    views = {
        name: ptfmt.Tensor.from_storage(storage, "float32", shape, stride, offset)
        for name, (shape, stride, offset, _) in recipes.VIEWS.items()
    }
    tied = recipes.tied()
    return {"dtypes": recipes.every_dtype(), "views": views, "tied": [tied, tied], **recipes.PLAIN}


def blank_model():
    tree = recipes.model()
    for name in {name for name, _ in recipes.FILLED + recipes.UNFILLED}:
        tree[name] = ptfmt.empty(tree[name].shape, tree[name].dtype)
    tree["head"] = tree["embed"]
    return tree


def write_text(path, text):
    path.write_bytes(text.rstrip("\n").encode() + b"\n")


def write_checkpoints(folder):
    ptfmt.save(checkpoint_tree(), folder / "checkpoint.pt")
    with ptfmt.Writer(folder / "writer.pt") as writer:
        for name, array in recipes.layers().items():
            writer[name] = array
        writer["config"] = recipes.PLAIN


def write_shards(folder):
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "layers.pt")
        ptfmt.save(recipes.layers(), source)
        for extension in ["pt", "safetensors"]:
            shards = folder / f"{extension}_shards"
            shards.mkdir()
            ptfmt.convert(source, shards / f"model.{extension}", max_shard_size=160)


def write_skeleton(folder):
    model = recipes.model()
    ptfmt.create(blank_model(), folder / "skeleton.pt")
    # Each opening has a log of its own, as the workers of a real job do.
    for fills in [recipes.FILLED[:2], recipes.FILLED[2:]]:
        with ptfmt.open(folder / "skeleton.pt", "r+") as skeleton:
            for name, index in fills:
                skeleton[name][index] = model[name][index]


def write_unfinished_sets(folder):
    layers = recipes.layers()
    blank = {name: ptfmt.empty(array.shape, array.dtype) for name, array in layers.items()}
    for extension in ["pt", "safetensors"]:
        path = folder / "unfinished" / extension / f"model.{extension}"
        ptfmt.create(blank, path, max_shard_size=160)
        with ptfmt.open(path, "r+") as skeleton:
            for name, array in layers.items():
                skeleton[name][:2] = array[:2]


def write_patch(folder):
    layers, path = recipes.layers(), folder / "unfinished" / "patch.pt"
    ptfmt.save(layers, path)
    ptfmt.unseal(path, [recipes.PATCHED])
    with ptfmt.open(path, "r+") as skeleton:
        skeleton[recipes.PATCHED][:2] = -layers[recipes.PATCHED][:2]


def write_layout(folder):
    layout = ptfmt.plan(blank_model(), name="raw", alignment=recipes.LAYOUT_ALIGNMENT)
    write_text(folder / "layout.json", layout.to_json())


def write_spec(folder):
    write_text(folder / "spec.json", json.dumps(recipes.SPEC, indent=1))
    target = folder / "specified.pt"
    output_of("skeleton", folder / "spec.json", target, "--skip-data", *recipes.SPEC_FLAGS)


def write_cases(folder):
    for name in [recipes.VALID_CASE, recipes.INVALID_CASE]:
        source = Path(output_of("conformance", "--list", "--case", name).strip())
        target = folder / "cases" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        for suffix in [".pt", ".json"]:
            shutil.copyfile(source.with_suffix(suffix), target.with_suffix(suffix))
    write_text(folder / "report.json", output_of("conformance", "--json", *recipes.CASE_FLAGS))


def main():
    folder = HERE / ptfmt.__version__
    if folder.exists():
        raise SystemExit(f"ptfmt {ptfmt.__version__} is recorded already")
    # A failure must not leave half a record, which could then never be replaced.
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        write_checkpoints(draft)
        write_shards(draft)
        write_skeleton(draft)
        write_unfinished_sets(draft)
        write_patch(draft)
        write_layout(draft)
        write_spec(draft)
        write_cases(draft)
        shutil.copytree(draft, folder)
    print(f"recorded {Path(ptfmt.__file__).parent} in {folder}")


if __name__ == "__main__":
    main()
