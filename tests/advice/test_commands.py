"""What a command tells its user to do, done: on single files, shards and training folders."""

import gzip
import io
import json
import os
import pickle
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt._cli import COMMANDS
from tests.formats.ranks.conftest import members
from tests.support import pickles
from tests.support.archives import tarred, unzip, unzipped, zipped
from tests.support.arrays import ramp
from tests.support.cases import case
from tests.support.samples import MODEL, STATE

REPORTED = Path(__file__).parents[1] / "formats" / "reported"
WEIGHTS = {name: ramp(1000, start=number) for number, name in enumerate("abcd")}


def said(cli, *words):
    """All that a command prints as it fails."""
    result = cli(*words, status=None)
    assert result.status, result
    return result.out + result.err


def contents(f):
    with ptfmt.open(f) as checkpoint:
        return {name: tensor.numpy().tolist() for name, tensor in checkpoint.items()}


def weights(names):
    return {name: WEIGHTS[name].tolist() for name in names}


def saved(tree):
    file = io.BytesIO()
    ptfmt.save(tree, file)
    return file.getvalue()


# Salvage


def cut(data):
    """Inside the tensor `d`."""
    return data[: data.index(WEIGHTS["d"].tobytes()) + 2000]


def changed(data):
    return data.replace(WEIGHTS["d"].tobytes(), bytes(4000))


def emptied(data):
    return data[:50]


WRAPPINGS = {
    "a file": lambda data: {"x": data},
    "a folder": lambda data: {"x/model.pt": data},
    "a Trainer's folder": lambda data: {"x/pytorch_model.bin": data, "x/optimizer.pt": MODEL},
    "gzip": lambda data: {"x": gzip.compress(data)},
    "a zip": lambda data: {"x": zipped({"run/model.pt": data}, 8)},
    "a tar": lambda data: {"x": tarred({"run/model.pt": data})},
}


@pytest.mark.parametrize("damage", [cut, changed])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_salvage_reaches_a_file_wherever_it_lies(cli, wrapping, damage):
    unzip(WRAPPINGS[wrapping](damage(saved(WEIGHTS))), Path())
    assert "ptfmt repack --salvage" in said(cli, "verify", "x")
    assert "lost d" in said(cli, "repack", "--salvage", "x", "out.pt")
    assert contents("out.pt") == weights("abc")


@pytest.mark.parametrize(
    ("extension", "damage", "kept"),
    [
        ("pt", cut, "abc"),
        ("pt", changed, "abc"),
        ("pt", emptied, "ab"),
        ("safetensors", cut, "abc"),
        ("safetensors", emptied, "ab"),
    ],
)
def test_salvage_keeps_what_is_left_of_shards(cli, extension, damage, kept):
    _, last, _ = ptfmt.convert(WEIGHTS, f"x/model.{extension}", max_shard_size=8000).files
    Path(last).write_bytes(damage(Path(last).read_bytes()))
    assert "ptfmt repack --salvage" in said(cli, "verify", "x")
    assert "lost d" in said(cli, "repack", "--salvage", "x", "out.pt")
    assert contents("out.pt") == weights(kept)


def test_salvage_joins_ranks_of_which_one_has_lost_its_end(cli):
    unzip(members("dtensor"), Path("whole"))
    last = max(unzip(members("dtensor"), Path("x")).iterdir())
    os.truncate(last, last.stat().st_size - 100)
    assert "ptfmt repack --salvage" in said(cli, "ls", "x")
    cli("repack", "--salvage", "x", "out.pt")
    cli("diff", "whole", "out.pt")


@pytest.mark.parametrize("name", ["freed_storage.pt", "trailing.safetensors"])
@pytest.mark.parametrize("command", ["ls", "verify"])
def test_salvage_in_a_folder_of_a_file_that_was_saved_wrongly(cli, name, command):
    unzip({name: (REPORTED / name).read_bytes()}, Path("x"))
    assert "ptfmt repack --salvage" in said(cli, command, "x")
    cli("repack", "--salvage", "x", "out.pt", status=None)
    assert list(contents("out.pt")) == ["good" if name.endswith(".pt") else "w"]


def test_salvage_of_a_freed_storage_in_any_container(cli):
    records = unzipped((REPORTED / "freed_storage.pt").read_bytes())
    unzip(records, Path("unzipped"))
    Path("deflated.pt").write_bytes(zipped(records, 8))
    for source in "unzipped", "deflated.pt":
        assert "ptfmt repack --salvage" in said(cli, "ls", source)
        assert "lost freed" in said(cli, "repack", "--salvage", source, "out.pt", "--force")
        assert list(contents("out.pt")) == ["good"]


def test_salvage_does_not_advise_itself(cli):
    Path("x").write_bytes(saved(WEIGHTS)[:100])
    assert "--salvage" not in said(cli, "repack", "--salvage", "x", "out.pt")


# Reading


READERS = [
    "ls X",
    "info X",
    "show X",
    "stats X",
    "verify X",
    "dump X",
    "diff X X",
    "convert X out.pt",
    "repack X out.pt",
]


def line(command, path):
    return [path if word == "X" else word for word in command.split()]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("run", ["safetensors", "rank_local"])
@pytest.mark.parametrize("command", READERS)
def test_assuming_that_ranks_are_complete(cli, command, run):
    unzip(members(run), Path("x"))
    (flag,) = re.findall(r"pass (--[\w-]+)", said(cli, *line(command, "x")))
    cli(*line(command, "x"), flag)


@pytest.mark.parametrize("command", [*READERS, "check X"])
def test_raising_a_limit(cli, command):
    Path("x").write_bytes(MODEL)
    words = [*line(command, "x"), "--limit", "opcodes=5"]
    flag, setting = re.search(r"pass (--limit) (\w+=)N", said(cli, *words)).groups()
    cli(*words, flag, setting + "1000")


@pytest.mark.parametrize("command", ["show X d", "stats X", "dump X", "convert X out.npz"])
def test_reading_past_a_wrong_checksum(cli, command):
    Path("x").write_bytes(changed(saved(WEIGHTS)))
    (flag,) = re.findall(r"pass (--[\w-]+)", said(cli, *line(command, "x")))
    cli(*line(command, "x"), flag)


@pytest.mark.parametrize("name", ["twice_zip.pt", "twice_legacy.pt", "several_pickles.pkl"])
@pytest.mark.parametrize("command", READERS)
def test_each_of_several_saves(cli, command, name):
    Path(name).write_bytes((REPORTED / name).read_bytes())
    paths = re.search(r"from '(.*)' to '(.*)'", said(cli, *line(command, name))).groups()
    for path in paths:
        cli(*line(command.replace("out.pt", "out.pt --force"), path))


def test_check_on_the_choice_from_an_archive(cli):
    Path("runs.zip").write_bytes(zipped({"best.pt": MODEL, "last.pt": MODEL}))
    example = re.search(r"as in '?([\w./]+\.pt)", said(cli, "check", "runs.zip"))[1]
    assert "`ptfmt repack`" in said(cli, "check", example)
    cli("repack", example, "out.pt")
    cli("check", "out.pt")


@pytest.mark.parametrize("command", ["show X", "convert X out.pt --key", "diff X X --both --key"])
def test_the_name_that_is_offered_for_a_mistyped_one(cli, command):
    Path("x").write_bytes(saved({"state_dict": WEIGHTS}))
    offered = re.search(r"did you mean '(.*)'", said(cli, *line(command, "x"), "statedict"))[1]
    cli(*line(command, "x"), offered)


def test_freeing_what_views_waste(cli):
    cli("repack", case("views/row"), "wasteful.pt", "--whole-storages")
    assert "'ptfmt repack' frees it" in cli("info", "wasteful.pt").out
    cli("repack", "wasteful.pt", "out.pt")
    assert cli("info", "out.pt", "--json").json["wasted_bytes"] == 0


# Writing


def flags_in(message):
    return re.findall(r"--[a-z-]+", message)


def test_widening_float8(cli):
    words = "convert", case("dtypes/float8_e5m2"), "out.npz"
    dtype, force = flags_in(said(cli, *words))
    cli(*words, dtype, "float32", force)
    assert contents("out.npz")["x"][0] == [2**-16, 2 * 2**-16, 3 * 2**-16]  # the bytes 1, 2 and 3


@pytest.mark.parametrize(("flag", "big"), [("--keep", 1e6), ("--force-dtype", np.inf)])
def test_values_that_rounding_would_ruin(cli, flag, big):
    ptfmt.save({"w": ramp(2), "big": np.float32([1e6])}, "x.pt")
    words = "convert", "x.pt", "out.pt", "--dtype", "float16"
    assert flag in flags_in(said(cli, *words))
    cli(*words, flag, *["big"] * (flag == "--keep"))
    assert contents("out.pt") == {"w": [1, 2], "big": [big]}


def test_the_dtypes_that_are_offered_for_rounding(cli):
    Path("x").write_bytes(MODEL)
    message = said(cli, "convert", "x", "out.pt", "--dtype", "int8")
    offered = re.findall(r"'(\w+)'", message.partition("choose from")[2])
    assert "bfloat16" in offered
    for dtype in offered:
        cli("convert", "x", "out.pt", "--force", "--dtype", dtype)
        assert ptfmt.open("out.pt")["w"].torch_dtype == dtype


def test_the_extensions_that_are_offered(cli):
    Path("x").write_bytes(MODEL)
    offered = re.findall(r"'(\.[\w.]+)'", said(cli, "convert", "x", "out.model"))
    assert ".safetensors" in offered
    for extension in offered:
        cli("convert", "x", "out" + extension)
        assert contents("out" + extension)["b"] == STATE["b"].tolist()


@pytest.mark.parametrize("field", ["state", "it's here", "-x", "a[0]*", "$(b)"])
def test_a_checkpoint_in_a_field_of_bytes(cli, field):
    Path("x").write_bytes(pickle.dumps({"w": ramp(2), field: MODEL}))
    message = said(cli, "convert", "x", "out.npz")
    excluding, reading = re.search(r"with (--exclude.*), or .* and (--key.*)", message).groups()
    cli("convert", "x", "rest.npz", *shlex.split(excluding))
    assert list(contents("rest.npz")) == ["w"]
    noted = [cli("ls", "x").err, cli("convert", "x", "copy.pt", "--dtype", "float16").err]
    for words in [reading, *(re.search("with (--key.*)", note)[1] for note in noted)]:
        cli("convert", "x", "inner.npz", "--force", *shlex.split(words))
        assert contents("inner.npz") == contents(MODEL)


@pytest.mark.parametrize("name", ["namespace", "module", "subclass", "wrapper_subclass", "enum"])
def test_foreign_objects_in_a_repack(cli, name):
    source = case(f"objects/{name}")
    message = said(cli, "repack", source, "out.pt")
    assert flags_in(message) == ["--drop-foreign", "--allow-global"]
    cli("repack", source, "plain.pt", "--drop-foreign")
    cli("check", "plain.pt")
    names = re.findall(r"'(\w+\.[\w.]+)'", message.partition("which")[0])
    cli("repack", source, "kept.pt", *(f"--allow-global={name}" for name in names))
    cli("diff", source, "kept.pt", "--values")


def test_dropping_what_is_foreign_in_any_reported_file(cli):
    """Among them is a model whose weight has its own module as an attribute."""
    followed = []
    for source in sorted(REPORTED.glob("*.p*")):
        if "--drop-foreign" in cli("repack", source, "out.pt", "--force", status=None).err:
            cli("repack", source, "out.pt", "--force", "--drop-foreign")
            cli("check", "out.pt")
            followed.append(source.name)
    assert "nf4_module.pt" in followed


def test_many_foreign_classes_are_all_named(cli):
    classes = b"".join(b"cmodels\nLayer%d\n" % number for number in range(30))
    Path("x").write_bytes(b"\x80\x02(" + classes + b"l.")
    names = re.findall(r"'(models\.\w+)'", said(cli, "repack", "x", "out.pt"))
    cli("repack", "x", "out.pt", *(f"--allow-global={name}" for name in names))
    assert len(ptfmt.load("out.pt")) == 30


@pytest.mark.parametrize(
    "command", ["convert X out.pt", "convert X out.pt --max-shard-size 20", "repack X out.pt"]
)
def test_replacing_an_output(cli, command):
    Path("x").write_bytes(MODEL)
    Path("out.pt").write_bytes(b"old")
    (flag,) = flags_in(said(cli, *line(command, "x")))
    cli(*line(command, "x"), flag)
    assert contents(max(Path().glob("out.pt*"))) == contents(MODEL)


def test_a_state_dict_that_cannot_be_known(cli):
    tables = {"_parameters": {"w": ramp(2)}, "_buffers": {}, "_modules": {}}
    module = ptfmt.load(
        pickles.dumps(pickles.record("net.Net", _state_dict_hooks={0: pickles.name("net.hook")}))
    )
    module.state.update(tables)
    ptfmt.save(module, "x.pt", allow_globals=["net.Net", "net.hook"])
    assert "without --state-dict" in said(cli, "convert", "x.pt", "out.npz", "--state-dict")
    cli("convert", "x.pt", "out.npz")
    assert contents("out.npz") == {"w": [1, 2]}


# Examples


def examples(cli, command):
    text = cli(command, "--help").out.replace("\\\n", "")
    found = re.findall(rf"^  ptfmt ({command}\b[^>\n]*)", text, re.MULTILINE)
    return list(map(shlex.split, found))


def lay_out_inputs(command):
    """The files that the examples name."""
    model = {"fc.weight": ramp(2, 2), "norm.weight": ramp(2), "norm.bias": ramp(2)}
    if command == "skeleton":
        shape = {"shape": ["vocab", 2], "dtype": "float32"}
        Path("spec.json").write_text(json.dumps({"dims": {"vocab": 4}, "tensors": {"w": shape}}))
        ptfmt.save(model, "small.pt")
        shutil.copy(case("meta/beside_data"), "meta.pt")
    elif command == "fill":
        shapes = {"norm.weight": 2, "embed.weight": (2048, 2)}
        ptfmt.create({name: ptfmt.empty(s, "float32") for name, s in shapes.items()}, "model.pt")
        np.save("norm.npy", ramp(2))
        np.save("rows.npy", ramp(1024, 2, dtype="float64"))
    elif command == "finalize":
        ptfmt.create(model, "model.pt")
    else:
        for name in "last.ckpt", "old.ckpt", "epoch3.ckpt", "epoch4.ckpt":
            ptfmt.save({"state_dict": {f"model.{n}": t for n, t in model.items()}}, name)
        ptfmt.save({"state_dict": {"_orig_mod.fc.weight": ramp(2)}}, "compiled.ckpt")
        ptfmt.save({"model": model}, "checkpoint.pt")
        ptfmt.save(model, "model.pt")
        Path("half-downloaded.pt").write_bytes(saved(model)[:-100])
    if command == "diff":
        ptfmt.convert(model, "model.safetensors")
        ptfmt.convert(model, "export.safetensors")


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"conformance"}))  # It needs a reader.
def test_the_examples_in_the_help_run(cli, tmp_path, monkeypatch, command):
    lines = examples(cli, command)
    assert lines
    for number, words in enumerate(lines):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        lay_out_inputs(command)
        cli(*words)
