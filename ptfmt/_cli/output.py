"""Printing: rich tables and progress on a terminal, plain text in a pipe.

Control characters are escaped here, so commands can pass names from a file as they are. rich is
imported only for a terminal.
"""

from __future__ import annotations

import io
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from .._io.threads import Progress
from .._text import escape

if TYPE_CHECKING:
    from rich.console import Console

_T = TypeVar("_T")

_MAX_CELL_WIDTH = 4096
_MAX_LABEL_WIDTH = 40
_MAX_BAR_WIDTH = 40
_MAX_PADDING = 100  # one absurd name must not push every row across the screen
_MAX_RICH_ROWS = 500  # rich lays out about 2,000 rows a second
_PROGRESS_DELAY = 0.3  # seconds of work before a progress bar is worth drawing


def prepare_streams() -> None:
    """Let printing survive a closed stream, as from `>&-`, and a name that cannot be encoded."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, io.StringIO())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _console(stream: TextIO) -> Console:
    """A rich console that reads no markup. With NO_COLOR it writes no styles at all."""
    from rich.console import Console

    return Console(
        file=stream,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


def line(text: str = "", style: str | None = None) -> None:
    """One line of the report. `style` is rich's, such as "bold red"."""
    text = escape(text, None)
    if style and _is_terminal(sys.stdout):
        _console(sys.stdout).print(text, style=style, soft_wrap=True)
    else:
        sys.stdout.write(text + "\n")


def note(text: str) -> None:
    """One line on standard error: something beside the report."""
    sys.stderr.write(f"ptfmt: {escape(text, None)}\n")


def warn(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        note(f"warning: {sentence}")


def heading(text: str) -> None:
    line()
    line(text, "bold")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def number(value: float, digits: int = 6) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"


def glyphs(drawn: _T, plain: _T) -> _T:
    """The first on a terminal that can draw lines and blocks, and the second elsewhere."""
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    return drawn if unicode and _is_terminal(sys.stdout) else plain


def facts(pairs: Sequence[tuple[str, str]], indent: int = 0) -> None:
    """Labels and their values, in two columns."""
    width = max(len(label) for label, _ in pairs)
    _spans([[(" " * indent + label.ljust(width + 2), "cyan"), (text, "")] for label, text in pairs])


def chart(bars: Sequence[tuple[str, int, str]]) -> None:
    """A bar for each (label, amount, caption). The longest has the full width."""
    labels = [escape(label, _MAX_LABEL_WIDTH) for label, _, _ in bars]
    label_width = max(map(len, labels))
    caption_width = max(len(caption) for _, _, caption in bars)
    largest = max(1, *(amount for _, amount, _ in bars))
    steps = glyphs("▏▎▍▌▋▊▉█", "#")  # the fractions of one character
    room = _console(sys.stdout).width if _is_terminal(sys.stdout) else 80
    width = min(max(room - label_width - caption_width - 7, 8), _MAX_BAR_WIDTH)
    rows = []
    for label, (_, amount, caption) in zip(labels, bars, strict=True):
        length = -(-amount * width * len(steps) // largest)  # in steps, rounded up
        whole, part = divmod(length, len(steps))
        bar = steps[-1] * whole
        if part:
            bar += steps[part - 1]
        figures = f"  {caption:>{caption_width}}"
        if bar:
            figures += "  "
        rows.append([(f"  {label:<{label_width}}", "cyan"), (figures, ""), (bar, "magenta")])
    _spans(rows)


def _spans(rows: list[list[tuple[str, str]]]) -> None:
    """Lines that are each made of (text, style) pairs."""
    rows = [[(escape(text, None), style) for text, style in row] for row in rows]
    if not _is_terminal(sys.stdout):
        sys.stdout.writelines("".join(text for text, _ in row) + "\n" for row in rows)
        return
    from rich.text import Text

    lines = Text("\n").join(Text.assemble(*row) for row in rows)
    _console(sys.stdout).print(lines, soft_wrap=True)


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[str] = ()) -> None:
    """Columns, with those named in `right` aligned to the right. A pipe gets no headers."""
    cells = [[escape(cell, _MAX_CELL_WIDTH) for cell in row] for row in rows]
    flush_right = [header in right for header in headers]
    if not cells:
        return
    if not _is_terminal(sys.stdout):
        _plain_table(cells, flush_right)
    elif len(cells) > _MAX_RICH_ROWS:
        _plain_table([list(headers), *cells], flush_right)
    else:
        _rich_table(headers, cells, flush_right)


def _plain_table(rows: list[list[str]], flush_right: list[bool]) -> None:
    widths = [min(max(map(len, column)), _MAX_PADDING) for column in zip(*rows, strict=True)]
    fields = []
    for right, width in zip(flush_right, widths, strict=True):
        align = ">" if right else "<"
        fields.append("{:" + f"{align}{width}" + "}")
    form = "  ".join(fields)
    sys.stdout.writelines(form.format(*row).rstrip() + "\n" for row in rows)


def _rich_table(headers: Sequence[str], rows: list[list[str]], flush_right: list[bool]) -> None:
    from rich import box
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for number, (header, right) in enumerate(zip(headers, flush_right, strict=True)):
        style = None if number else "cyan"
        grid.add_column(header, justify="right" if right else "left", style=style, overflow="fold")
    for row in rows:
        grid.add_row(*row)
    _console(sys.stdout).print(grid)


def print_json(document: Any) -> None:
    """Strict JSON, in ASCII. JSON has no NaN or infinity, so those become strings."""
    import json

    try:
        text = json.dumps(document, allow_nan=False)
    except ValueError:
        text = json.dumps(_finite(document))
    sys.stdout.write(text.replace("\x7f", "\\u007f") + "\n")


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return dict(zip(value, map(_finite, value.values()), strict=True))
    if isinstance(value, (list, tuple)):
        return list(map(_finite, value))
    return value


@contextmanager
def progress(label: str) -> Iterator[Progress | None]:
    """A `progress` callback that draws a bar on standard error once the work proves long."""
    if not _is_terminal(sys.stderr):
        yield None
        return
    start = time.monotonic()
    draw: Progress | None = None
    with ExitStack() as shown:

        def advance(done: int, total: int) -> None:
            nonlocal draw
            if draw is None and time.monotonic() - start >= _PROGRESS_DELAY:
                draw = shown.enter_context(_progress_bar(label))
            if draw is not None:
                draw(done, total)

        yield advance


@contextmanager
def _progress_bar(label: str) -> Iterator[Progress]:
    from rich import progress as parts

    columns = (
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(),
        parts.DownloadColumn(binary_units=True),
        parts.TransferSpeedColumn(),
        parts.TimeRemainingColumn(),
    )
    errors = _console(sys.stderr)
    with parts.Progress(*columns, console=errors, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
