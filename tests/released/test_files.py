"""Files that a release wrote go on working. Every expected value comes from the recipes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.skeletons import file_of

from . import recipes
from .record import blank_model, checkpoint_tree
from .releases import HERE, RELEASES, output_of, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_the_first_release_is_recorded():
    assert "0.1.0" in [release.name for release in RELEASES]


def assert_same(actual, expected):
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def assert_holds(path, expected):
    with ptfmt.open(path) as checkpoint:
        assert list(checkpoint) == list(expected)
        for name, array in expected.items():
            assert_same(checkpoint[name], array)
    assert ptfmt.verify(path).ok


def assert_includes(today, stored):
    """Compare JSON documents, which may gain keys within a version."""
    if isinstance(stored, dict):
        assert set(stored) <= set(today)
        for key, value in stored.items():
            assert_includes(today[key], value)
    elif isinstance(stored, list):
        for item, value in zip(today, stored, strict=True):
            assert_includes(item, value)
    else:
        assert (type(today), today) == (type(stored), stored)


def plain_save(tree, folder, **options):
    ptfmt.save(tree, folder / "plain.pt", **options)
    return (folder / "plain.pt").read_bytes()


def test_the_checkpoint_opens(release):
    assert_holds(release / "checkpoint.pt", recipes.checkpoint())
    with ptfmt.open(release / "checkpoint.pt") as checkpoint:
        for name, (_, stride, offset, _) in recipes.VIEWS.items():
            view = checkpoint[f"views.{name}"]
            assert (view.stride, view.storage_offset) == (stride, offset)


@pytest.mark.parametrize("mmap", [False, True])
def test_the_checkpoint_loads_with_its_sharing(release, mmap):
    tree = ptfmt.load(release / "checkpoint.pt", mmap=mmap, weights_only=True)
    assert {key: tree[key] for key in recipes.PLAIN} == recipes.PLAIN
    for name, array in recipes.every_dtype().items():
        assert_same(tree["dtypes"][name], array)
    for name, (*_, take) in recipes.VIEWS.items():
        assert_same(tree["views"][name], take(recipes.base()))
        assert np.shares_memory(tree["views"][name], tree["views"]["whole"])
    assert_same(tree["tied"][0], recipes.tied())
    assert np.shares_memory(*tree["tied"])


def test_the_checkpoint_is_saved_the_same_today(release, tmp_path):
    stored = release / "checkpoint.pt"
    assert plain_save(checkpoint_tree(), tmp_path, name="checkpoint") == stored.read_bytes()
    with ptfmt.open(stored) as checkpoint:
        assert plain_save(checkpoint.tree, tmp_path, name="checkpoint") == stored.read_bytes()


def test_the_writers_file_opens(release):
    assert_holds(release / "writer.pt", recipes.layers())
    assert ptfmt.load(release / "writer.pt")["config"] == recipes.PLAIN


@pytest.mark.parametrize("extension", ["pt", "safetensors"])
def test_the_shards_open(release, extension):
    folder = release / f"{extension}_shards"
    assert len(list(folder.glob(f"*.{extension}"))) > 1
    assert_holds(folder / f"model.{extension}.index.json", recipes.layers())
    assert_holds(folder, recipes.layers())


@pytest.fixture
def skeleton(release, tmp_path):
    """The half-filled skeleton as git checks it out: the same bytes, a new inode and time."""
    path = tmp_path / "skeleton.pt"
    for stored in release.glob("skeleton.pt*"):
        if stored.is_dir():
            shutil.copytree(stored, tmp_path / stored.name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(stored, path)
    return path


def resume_and_seal(path):
    model = recipes.model()
    with ptfmt.open(path, "r+") as checkpoint:
        for name, index in recipes.UNFILLED:
            checkpoint[name][index] = model[name][index]
        assert checkpoint.missing() == []
    ptfmt.finalize(path)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_the_skeleton_knows_what_is_missing(skeleton, mode):
    model = recipes.model()
    with ptfmt.open(skeleton, mode) as checkpoint:
        assert checkpoint.missing() == ["embed", "columns", "every_other", "untouched", "head"]
        assert_same(checkpoint["bias"], model["bias"])
        for name, index in recipes.FILLED:
            assert_same(checkpoint[name][index], model[name][index])
        for name in {name for name, _ in recipes.FILLED + recipes.UNFILLED}:
            for place, filled in np.ndenumerate(filled_part(name)):
                assert checkpoint[name].is_filled(place) == filled, (name, place)
        for name, index in recipes.UNFILLED:
            with pytest.raises(ptfmt.NoDataError):
                checkpoint[name][index]


def filled_part(name):
    mask = np.zeros(recipes.model()[name].shape, bool)
    for other, index in recipes.FILLED:
        if other == name:
            mask[index] = True
    return mask


def test_the_skeleton_is_sealed_only_once_resumed(skeleton, tmp_path):
    with pytest.raises(ptfmt.NoDataError):
        ptfmt.finalize(skeleton)
    resume_and_seal(skeleton)
    assert not (tmp_path / "skeleton.pt.journal").exists()
    assert skeleton.read_bytes() == plain_save(recipes.model(), tmp_path, name="skeleton")
    assert_holds(skeleton, arrays_of(recipes.model()))


@pytest.fixture(params=sorted(HERE.glob("*/unfinished")), ids=lambda folder: folder.parent.name)
def unfinished(request, tmp_path):
    """Half-filled sets of shards and a half-done patch, which releases have since 0.3.0."""
    return shutil.copytree(request.param, tmp_path / "unfinished", copy_function=shutil.copyfile)


@pytest.mark.parametrize("extension", ["pt", "safetensors"])
def test_a_half_filled_set_resumes(unfinished, extension):
    path, layers = unfinished / extension / f"model.{extension}", recipes.layers()
    with ptfmt.open(path, "r+") as checkpoint:
        assert checkpoint.missing() == list(layers)
        for name, array in layers.items():
            checkpoint[name][2:] = array[2:]
    assert ptfmt.finalize(path)
    assert_holds(path.parent, layers)


def test_a_half_done_patch_resumes(unfinished, tmp_path):
    path, layers = unfinished / "patch.pt", recipes.layers()
    layers[recipes.PATCHED] *= -1
    with ptfmt.open(path, "r+") as checkpoint:
        assert checkpoint.missing() == [recipes.PATCHED]
        checkpoint[recipes.PATCHED][2:] = layers[recipes.PATCHED][2:]
    assert ptfmt.finalize(path)
    assert path.read_bytes() == plain_save(layers, tmp_path, name="patch")


def arrays_of(tree):
    return {name: value for name, value in tree.items() if isinstance(value, np.ndarray)}


@pytest.mark.torch
def test_the_resumed_skeleton_has_torchs_bytes(skeleton, tmp_path, torch):
    tree = recipes.model()
    for name, array in arrays_of(tree).items():
        dtype = getattr(torch, array.dtype.name)
        tree[name] = torch.tensor(array.astype(np.float64), dtype=dtype)
    tree["head"] = tree["embed"]
    reference = tmp_path / "torch" / "skeleton.pt"
    reference.parent.mkdir()
    torch.save(tree, reference)

    resume_and_seal(skeleton)
    assert skeleton.read_bytes() == reference.read_bytes()


def test_the_layout_is_todays_plan(release):
    stored = json.loads((release / "layout.json").read_bytes())
    plan = ptfmt.plan(blank_model(), name="raw", alignment=recipes.LAYOUT_ALIGNMENT)
    today = json.loads(plan.to_json())
    assert list(today["tensors"]) == list(stored["tensors"])
    assert_includes(today, stored)


def test_the_layout_fills_a_skeleton(release, tmp_path):
    layout = json.loads((release / "layout.json").read_bytes())
    model = recipes.model()
    path = tmp_path / "raw.pt"
    ptfmt.create(blank_model(), path, alignment=layout["alignment"])
    assert file_of(path).stat().st_size == layout["size"]

    with open(file_of(path), "r+b") as file:
        for name, place in layout["tensors"].items():
            for index in np.ndindex(*place["shape"]):
                elements = sum(i * step for i, step in zip(index, place["stride"], strict=True))
                file.seek(place["offset"] + place["itemsize"] * elements)
                file.write(model[name][index].tobytes())
    ptfmt.finalize(path, assume_filled=True)

    assert_holds(path, arrays_of(model))
    plain = plain_save(model, tmp_path, name="raw", alignment=layout["alignment"])
    assert path.read_bytes() == plain


def test_the_spec_gives_the_same_skeleton(release, tmp_path):
    path = tmp_path / "specified.pt"
    output_of("skeleton", release / "spec.json", path, *recipes.SPEC_FLAGS)
    assert file_of(path).read_bytes() == (release / "specified.pt").read_bytes()

    values = recipes.specified()
    with ptfmt.open(path, "r+") as checkpoint:
        scale = checkpoint["scale"]
        assert (scale.device, scale.is_parameter, scale.requires_grad) == ("cuda:0", True, True)
        # The head is left out, so that it is filled only if it is tied.
        for name in ["embed", "scale", "step"]:
            checkpoint[name] = values[name]
    ptfmt.finalize(path)
    assert_holds(path, values)


def test_the_cases_open_or_are_refused(release):
    valid = release / "cases" / f"{recipes.VALID_CASE}.pt"
    assert_holds(valid, {"x": recipes.ramp((2, 3), "float32").T})
    stored = json.loads(valid.with_suffix(".json").read_bytes())
    assert_includes(json.loads(output_of("dump", valid))["value"], stored["value"])

    invalid = release / "cases" / f"{recipes.INVALID_CASE}.pt"
    with pytest.raises(ptfmt.CorruptError):
        ptfmt.load(invalid)
    assert run("dump", invalid)[0] == 1


@pytest.fixture
def installation(release, tmp_path):
    """A copy of today's package whose only cases are the release's, and the folder of those.

    The command takes no folder of cases, so they go where `--list` says that it looks.
    """
    package = Path(ptfmt.__file__).resolve().parent
    listed = Path(output_of("conformance", "--list", "--case", recipes.VALID_CASE).strip())
    cases = tmp_path / listed.resolve().parents[2].relative_to(package.parent)
    shutil.copytree(package, tmp_path / "ptfmt")
    if cases.exists():
        shutil.rmtree(cases)
    shutil.copytree(release / "cases", cases)
    return tmp_path, cases


def conformance_in(folder):
    command = [sys.executable, "-m", "ptfmt", "conformance", "--json", *recipes.CASE_FLAGS]
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, timeout=120)
    return done.returncode, json.loads(done.stdout)


def test_the_cases_run_and_give_the_same_report(release, installation):
    folder, cases = installation
    status, report = conformance_in(folder)
    assert (status, report["passed"]) == (0, True)
    verdicts = {case["name"]: case["verdict"] for case in report["suites"][0]["cases"]}
    assert verdicts == {recipes.VALID_CASE: "right", recipes.INVALID_CASE: "refused"}

    # A title names the release that ran, and a note is a message whose wording may change.
    stored = json.loads((release / "report.json").read_bytes())
    for suite in stored["suites"]:
        suite["title"] = suite["title"].replace(release.name, ptfmt.__version__)
        for case in suite["cases"]:
            case.pop("note", None)
    assert_includes(report, stored)

    # A wrong expectation must fail, or it was not the stored case that ran.
    expectation = cases / f"{recipes.VALID_CASE}.json"
    expectation.write_text(expectation.read_text().replace("float32", "int32"))
    status, report = conformance_in(folder)
    assert (status, report["passed"]) == (1, False)
