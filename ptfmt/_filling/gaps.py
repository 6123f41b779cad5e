"""Describing the unfilled elements of a view as a few indices."""

from __future__ import annotations

from collections.abc import Callable

from .._storage.boxes import Box, slices_of
from .._storage.view import View, length_of

MAX_GAPS = 1024
_LONG = 4  # An axis of more steps is first tried whole, as most gaps span most axes.
ViewTest = Callable[[View], bool]


def find_gaps(view: View, is_full: ViewTest, is_blank: ViewTest) -> list[tuple[slice, ...]]:
    """Indices that share no element, and together pick all that are not filled.

    They pick nothing else, unless that would take more than about `MAX_GAPS` of them.
    """
    axes = view.storage_order()[::-1]  # innermost first
    gaps: list[Box] = []
    waiting = [tuple(map(range, view.shape))] if view.size else []

    def full(box: Box) -> bool:
        return is_full(view.part(slices_of(box)))

    def blank(box: Box) -> bool:
        return is_blank(view.part(slices_of(box)))

    while waiting:
        box = waiting.pop()
        if full(box):
            continue
        if len(gaps) >= MAX_GAPS or blank(box):
            gaps.append(box)
            continue
        corner = tuple(span[:1] for span in box)
        is_filled = full(corner)
        for axis in axes:
            corner = _grown(corner, axis, box[axis], full if is_filled else blank)
        if not is_filled:
            gaps.append(corner)
        for axis in reversed(axes):
            rest = box[axis][length_of(corner[axis]) :]
            if rest:
                waiting.append(_with_span(box, axis, rest))
            box = _with_span(box, axis, corner[axis])
    for axis in axes:
        gaps = _merged(gaps, axis)
    gaps.sort(key=lambda box: [span.start for span in box])
    return [tuple(slice(span.start, span.stop) for span in box) for box in gaps]


def _with_span(box: Box, axis: int, span: range) -> Box:
    return *box[:axis], span, *box[axis + 1 :]


def _grown(box: Box, axis: int, room: range, test: Callable[[Box], bool]) -> Box:
    """The box, as far along one axis as it passes `test`. It has passed for one step."""

    def passes(start: int, stop: int) -> bool:
        return test(_with_span(box, axis, room[start:stop]))

    whole = length_of(room)
    if whole > _LONG and passes(1, whole):
        return _with_span(box, axis, room)
    length, step = 1, 1
    while length < whole and passes(length, length + step):
        length += step
        step *= 2
    while length < whole and step > 1:  # The end is now known to come within `step`.
        step //= 2
        if passes(length, length + step):
            length += step
    return _with_span(box, axis, room[:length])


def _merged(boxes: list[Box], axis: int) -> list[Box]:
    """The same elements, with boxes joined where one carries on from another along `axis`."""
    lines: dict[Box, list[range]] = {}
    for box in sorted(boxes, key=lambda box: box[axis].start):
        spans = lines.setdefault(_with_span(box, axis, range(0)), [])
        if spans and spans[-1].stop == box[axis].start:
            spans[-1] = range(spans[-1].start, box[axis].stop)
        else:
            spans.append(box[axis])
    return [_with_span(line, axis, span) for line, spans in lines.items() for span in spans]
