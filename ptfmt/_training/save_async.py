"""`save_async`."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from .._errors import located
from .._io.background import BACKGROUND, made_absolute
from .._io.opening import Output, display_name
from .._io.threads import Progress
from .._layout import Layout
from .._save import draft_for, save_draft


def save_async(
    obj: Any,
    f: Output,
    *,
    drop_foreign: bool = False,
    skip_data: bool = False,
    whole_storages: bool = False,
    name: str | None = None,
    alignment: int = 64,
    allow_globals: Iterable[str] = (),
    fsync: bool | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Future[Layout]:
    """Copy the values of `obj`, and write on another thread what `save` would write now.

    An object that `save` would refuse raises at once. One save runs at a time, so there is one copy
    at most: the next call waits for it, and raises a failure that nobody took from the future. So
    does the process at its end, where such a failure makes its status 1.
    """
    shown, target = display_name(f), made_absolute(f)
    with BACKGROUND.turn(), located(file=shown):
        draft = draft_for(
            obj,
            f,
            name,
            alignment,
            allow_globals,
            drop_foreign=drop_foreign,
            skip_data=skip_data,
            whole_storages=whole_storages,
        )
        if not skip_data:
            draft.take_snapshot()

        def write() -> Layout:
            try:
                with located(file=shown):
                    return save_draft(
                        draft, target, fsync, progress, storage_options, skip_data=skip_data
                    )
            finally:
                draft.keys.payloads.clear()  # The traceback of a failure would keep the snapshot.

        return BACKGROUND.start(target, write)
