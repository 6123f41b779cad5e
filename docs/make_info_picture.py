"""Draw docs/info.svg: what `ptfmt info` prints on a terminal. It needs a POSIX pseudo-terminal.

    python docs/make_info_picture.py

The checkpoint is a half-filled skeleton of a small language model, so it takes little disk.
"""

import io
import os
import pty
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

import ptfmt

COLUMNS = 76
FILE = "model.pt"


def model(vocab=32000, width=512, layers=6):
    embedding = ptfmt.empty((vocab, width), "bfloat16")
    state = {"embed.weight": embedding}
    for stack, attentions in (("encoder", ["self"]), ("decoder", ["self", "cross"])):
        for layer in (f"{stack}.{number}" for number in range(layers)):
            for attention in attentions:
                state[f"{layer}.{attention}.weight"] = ptfmt.empty((4 * width, width), "bfloat16")
            state[f"{layer}.mlp.weight"] = ptfmt.empty((8 * width, width), "float8_e4m3fn")
            state[f"{layer}.norm.weight"] = ptfmt.empty(width, "float32")
    return {**state, "position.weight": ptfmt.empty((2048, width), "float32"), "head": embedding}


def on_terminal(folder, *words):
    ours, theirs = pty.openpty()
    variables = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    variables |= {"TERM": "xterm", "COLUMNS": str(COLUMNS), "PYTHONUTF8": "1"}
    variables["PYTHONPATH"] = str(Path(ptfmt.__file__).parents[1])
    command = [sys.executable, "-m", "ptfmt", *words]
    subprocess.run(command, cwd=folder, env=variables, stdout=theirs, check=True)
    os.set_blocking(ours, False)
    with open(ours, "rb") as terminal, open(theirs, "wb"):
        return terminal.read().decode().replace("\r\n", "\n").rstrip()


def main():
    with tempfile.TemporaryDirectory() as folder:
        ptfmt.create(model(), Path(folder, FILE))
        with ptfmt.open(Path(folder, FILE), "r+") as skeleton:
            skeleton["embed.weight"] = ml_dtypes.bfloat16(0)
        shown = on_terminal(folder, "info", FILE)
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text.from_ansi(shown))
    picture = console.export_svg(title=f"ptfmt info {FILE}", theme=MONOKAI, unique_id="info")
    offline = re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    Path(__file__).with_name("info.svg").write_text(offline, encoding="utf-8")


if __name__ == "__main__":
    main()
