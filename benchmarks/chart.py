"""A bar chart of speed-ups, as an SVG with no dependencies."""

from __future__ import annotations

import math
from collections.abc import Mapping
from html import escape

_COLOURS = {"load": "#1f6feb", "save": "#d4a72c"}
_WIDTH, _LEFT, _BAR = 760, 320, 15


def draw(speedups: Mapping[str, Mapping[str, float]], title: str) -> str:
    """One group of bars for each piece of work, on a log scale, growing from the line at 1x."""
    ratios = [ratio for group in speedups.values() for ratio in group.values()]
    low, high = math.log(min(1, *ratios)), math.log(max(2, *ratios))

    def x(ratio: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - 130) * (math.log(ratio) - low) / (high - low)

    parts, y = [f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>'], 40
    for work, group in speedups.items():
        parts.append(f'<text x="10" y="{y + 11}">{escape(work)}</text>')
        for name, ratio in group.items():
            left, right = sorted((x(1), x(ratio)))
            box = f'x="{left:.1f}" y="{y}" width="{right - left:.1f}" height="{_BAR - 2}"'
            parts.append(f'<rect {box} fill="{_COLOURS[name]}"/>')
            label = f"{ratio:.1f}x {escape(name)}"
            parts.append(f'<text x="{right + 5:.1f}" y="{y + 11}" font-size="11">{label}</text>')
            y += _BAR
        y += 10
    parts.append(f'<path d="M{x(1):.1f} 34V{y}" stroke="#57606a"/>')
    size = f'width="{_WIDTH}" height="{y + 6}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
