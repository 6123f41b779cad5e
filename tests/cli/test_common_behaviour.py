"""What every command does alike: help, errors, pipes, terminals and memory."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt._cli import COMMANDS
from tests.support.arrays import arange
from tests.support.cases import ROOT, VALID_CASES, case
from tests.support.memory import traced
from tests.support.saving import saved_at

HOSTILE = "\x1b]0;title\x07\x1b[31m[bold red]x[/]:smile:\n\u202e"
posix = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")


def start(*words, code="", environment=(), **streams):
    program = f"import sys, ptfmt._cli\n{code}\nsys.exit(ptfmt._cli.main())"
    variables = {key: value for key, value in os.environ.items() if "COLOR" not in key}
    variables |= {"PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1"}
    command = [sys.executable, "-c", program, *map(str, words)]
    return subprocess.Popen(command, env=variables | dict(environment), **streams)


def on_terminal(*words, stream="stdout", **options):
    import pty

    ours, theirs = pty.openpty()
    streams = {"stdout": subprocess.DEVNULL, stream: theirs}
    with start(*words, **options, **streams), open(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        shown = b""
        try:
            while piece := terminal.read(4096):
                shown += piece
        except OSError:  # how Linux says that the other end has closed
            pass
    return shown.decode()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    text = cli(command, "--help").out
    examples = re.findall(rf"^  ptfmt {command}\b.*", text.replace("\\\n", ""), re.MULTILINE)
    flags = {word for line in examples for word in shlex.split(line) if word.startswith("--")}
    assert examples and all(flag in text.partition("\n\n")[0] for flag in flags)


@pytest.mark.parametrize("words", [[], ["nonsense"], ["ls"], ["ls", "a", "--nope"], ["diff", "a"]])
def test_wrong_usage(cli, words):
    result = cli(*words, status=2)
    assert result.out == "" and result.err.count("\n") == 1 and "--help" in result.err


@pytest.mark.parametrize("content", [None, b"", b"<html>", b"PK\3\4" + bytes(99)])
def test_unreadable_input_gets_one_line(cli, content):
    if content is not None:
        Path("bad").write_bytes(content)
    for words in (
        ["ls"],
        ["info"],
        ["show"],
        ["stats"],
        ["finalize"],
        ["diff", "bad"],
        ["fill", "w", "a.npy"],
    ):
        result = cli(words[0], "bad", *words[1:], status=3)
        assert result.err.startswith("ptfmt: bad: ") and result.err.count("\n") == 1


@pytest.mark.parametrize("words", [["convert"], ["repack"], ["skeleton", "--like"]])
def test_an_output_is_replaced_only_with_force(cli, words):
    Path("o.pt").write_text("precious")
    assert "--force" in cli(*words, case("dense/matrix"), "o.pt", status=3).err
    assert Path("o.pt").read_text() == "precious"
    cli(*words, case("dense/matrix"), "o.pt", "--force")
    if words[0] == "skeleton":  # The old file keeps the name until the new one is sealed.
        assert Path("o.pt").read_text() == "precious"
        np.save("x.npy", ptfmt.load(case("dense/matrix"))["x"])
        cli("fill", "o.pt", "x", "x.npy")
        cli("finalize", "o.pt")
    assert Path("o.pt").read_bytes().startswith(b"PK")


def test_python_dash_m_and_a_light_ls():
    command = [sys.executable, "-X", "importtime", "-m", "ptfmt", "ls", case("dtypes/bfloat16")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "bfloat16" in done.stdout
    assert not re.search(r"\| +(rich|ml_dtypes|fsspec)$", done.stderr, re.MULTILINE)


@posix
def test_a_closed_pipe_is_quiet(tmp_path):
    path = saved_at(tmp_path / "m.pt", {f"{n}" * 30: arange(1) for n in range(3000)})
    with start("ls", path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)


@posix
def test_salvage_from_a_pipe(tmp_path):
    cut = saved_at(tmp_path / "m.pt", {"w": arange(100)}).read_bytes()[:-100]
    words = "repack", "/dev/stdin", tmp_path / "out.pt", "--salvage"
    with start(*words, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.communicate(cut)
    assert child.returncode == 0
    assert ptfmt.load(tmp_path / "out.pt")["w"].tolist() == list(range(100))


def test_names_stay_text_in_a_pipe(cli):
    saved_at("m.pt", {HOSTILE: arange(2), "v" + HOSTILE: HOSTILE})
    saved_at("other.pt", {"w": arange(1)})
    for words in (
        ["ls"],
        ["ls", "--tree"],
        ["ls", "--json"],
        ["info"],
        ["show"],
        ["show", HOSTILE],
        ["stats"],
    ):
        assert cli(words[0], "m.pt", *words[1:]).out.replace("\n", "").isprintable()
    for words in (
        ["diff", "m.pt", "other.pt"],
        ["convert", "m.pt", "o.npz"],
        ["show", "m.pt", "z"],
    ):
        result = cli(*words, status=None)
        assert (result.out + result.err).replace("\n", "").isprintable()
    assert cli("ls", "m.pt", "--json").json[0]["name"] == HOSTILE


@posix
@pytest.mark.parametrize("command", ["ls", "info"])
def test_a_terminal(tmp_path, command):
    path = saved_at(tmp_path / "m.pt", {"[bold red]x[/]:smile:\x1b[2J": arange(2), "b": arange(9)})
    colored = on_terminal(command, path)
    assert "\x1b[36m" in colored and "\x1b[2J" not in colored
    plain = on_terminal(command, path, environment={"NO_COLOR": "1"})
    assert "\x1b" not in plain and r"[bold red]x[/]:smile:\x1b[2J" in plain
    assert ("─" if command == "ls" else "█") in plain


@posix
def test_long_work_draws_a_bar_on_standard_error(tmp_path):
    path = saved_at(tmp_path / "m.pt", {"w": arange(2**20)})
    impatient = "ptfmt._cli.output._PROGRESS_DELAY = 0"
    shown = on_terminal("convert", path, tmp_path / "o.npz", stream="stderr", code=impatient)
    assert "converting" in shown and "MiB" in shown and re.search(r"\d:\d\d:\d\d", shown)
    assert "measuring" in on_terminal("stats", path, stream="stderr", code=impatient)


@pytest.mark.slow
def test_one_large_strided_tensor_is_streamed(cli, monkeypatch):
    monkeypatch.setattr("ptfmt._storage.gather._BLOCK", 2**21)
    values = np.arange(2**24, dtype=np.float64).reshape(2**4, 2**20)
    saved_at("m.pt", {"w": values.T})
    for words in (
        ["convert", "m.pt", "o.safetensors", "--dtype", "float32"],
        ["convert", "m.pt", "o.pt", "--dtype", "float32"],
        ["diff", "o.safetensors", "m.pt", "--atol", "1e-9"],
        ["repack", "m.pt", "r.pt", "--salvage"],
        ["show", "m.pt", "w"],
        ["stats", "m.pt"],
    ):
        with traced() as memory:
            cli(*words)
        assert memory.peak < values.nbytes / 2, words
    assert Path("o.safetensors").read_bytes().endswith(values.T.astype(np.float32).tobytes())


def run_everything(cli, path):
    """No command raises, and each file that is written has its source's tensors."""
    listed = cli("ls", path, "--json", status=None)
    names = [entry["name"] for entry in listed.json] if listed.status == 0 else []
    for words in (["info"], ["show"], ["show", "--json"], ["verify"], ["show", *names[:1]]):
        cli(words[0], path, *words[1:], status=None)
    measured = cli("stats", path, "--json", status=None)
    if measured.status == 0 and listed.status == 0:
        assert len(measured.json) >= len(names)
        assert cli("diff", path, path, "--values", "--json", status=None).json["differences"] == []
    for words in (["convert", "o.safetensors"], ["repack", "o.pt", "--salvage", "--drop-foreign"]):
        Path(words[1]).unlink(missing_ok=True)
        if cli(words[0], path, *words[1:], status=None).status == 0 and listed.status == 0:
            found = cli("diff", path, words[1], "--json", status=None)
            if found.status == 1 and found.json["skipped"] and words[0] == "convert":
                assert all("not say its key" in why for why in found.json["skipped"].values()), path
                assert found.json["differences"] == [], path
                continue
            assert found.status == 0 or "wrapper" in path.name or "ml_dtypes" in found.err, path


@pytest.mark.slow
@pytest.mark.parametrize("tier", sorted(path.name for path in VALID_CASES.iterdir()))
def test_a_third_of_the_cases(cli, tier):
    for path in sorted(VALID_CASES.parent.glob(f"*/{tier}/*.pt"))[::3]:
        run_everything(cli, path)


@pytest.mark.corpus
def test_public_checkpoints_and_all_cases(cli, corpus):
    paths = [p for p in sorted(corpus.glob("public/*/*")) if not re.match("LICEN|COPY", p.name)]
    assert len(paths) >= 100
    for path in [*paths, *sorted(VALID_CASES.parent.glob("*/*/*.pt"))]:
        run_everything(cli, path)


def test_no_command_at_all(cli):
    assert "required: COMMAND;" in cli(status=2).err


def test_closed_streams_leave_the_status_as_it_is(cli, monkeypatch):
    saved_at("m.pt", {"w": arange(2)})
    for name, status in (("m.pt", 0), ("absent.pt", 3)):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", None)
            patch.setattr(sys, "stderr", None)
            cli("info", name, status=status)
