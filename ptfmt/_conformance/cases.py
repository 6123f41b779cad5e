"""Finding, choosing and exporting the cases."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from .. import __version__
from .description import Node

TIERS = (
    *("dense", "views", "dtypes", "values", "sparse", "quantized", "nested", "meta", "marks"),
    *("objects", "skeleton", "containers"),
)
_MANIFEST_FORMAT, _MANIFEST_VERSION = "ptfmt-cases", 1


@dataclass(frozen=True)
class Case:
    """A checkpoint and its JSON, whose fields spec/cases.md defines."""

    path: Path

    @cached_property
    def name(self) -> str:
        return "/".join(self.path.with_suffix("").parts[-3:])

    @property
    def tier(self) -> str:
        return self.path.parent.name

    @property
    def valid(self) -> bool:
        return self.name.startswith("valid/")

    @property
    def about(self) -> str:
        return str(self._fields["about"])

    @property
    def origin(self) -> str:
        return str(self._fields["origin"])

    @property
    def torch(self) -> Node:
        return dict(self._fields["torch"])

    @property
    def value(self) -> Node | None:
        return self._fields.get("value")

    @cached_property
    def _fields(self) -> Node:
        return dict(json.loads(self.path.with_suffix(".json").read_bytes()))

    def matches(self, pattern: str) -> bool:
        """Whether a glob matches the whole name, or its last one or two parts."""
        return fnmatchcase(self.name, pattern) or fnmatchcase(self.name, f"*/{pattern}")


def cases_folder() -> Path:
    """The copy in the wheel, or spec/cases in a checkout."""
    here = Path(__file__).resolve().parent
    packaged = here / "case_files"
    return packaged if packaged.is_dir() else here.parents[1] / "spec" / "cases"


def find_cases(tiers: Collection[str] = (), patterns: Collection[str] = ()) -> list[Case]:
    """The cases in any of `tiers` that match any of `patterns`. Either, if empty, allows all."""
    root = cases_folder()
    cases = []
    for tier in TIERS:
        if tiers and tier not in tiers:
            continue
        for validity in ("valid", "invalid"):
            cases += [Case(path) for path in sorted((root / validity / tier).glob("*.pt"))]
    if patterns:
        cases = [case for case in cases if any(map(case.matches, patterns))]
    return cases


def export(cases: Sequence[Case], folder: Path) -> Path:
    """Copy cases into a folder that is new, empty or an earlier export. Gives its manifest."""
    manifest = folder / "manifest.json"
    if folder.is_dir() and any(folder.iterdir()) and not _is_manifest(manifest):
        raise ValueError(f"{folder} holds other files; give a new or empty folder")
    entries = []
    for case in cases:
        files = {"file": f"{case.name}.pt", "json": f"{case.name}.json"}
        (folder / case.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(case.path, folder / files["file"])
        shutil.copyfile(case.path.with_suffix(".json"), folder / files["json"])
        digest = hashlib.sha256(case.path.read_bytes()).hexdigest()
        facts = {"name": case.name, "tier": case.tier, "valid": case.valid, "about": case.about}
        entries.append({**facts, **files, "sha256": digest})
    tiers = [tier for tier in TIERS if any(case.tier == tier for case in cases)]
    head = {"format": _MANIFEST_FORMAT, "version": _MANIFEST_VERSION, "ptfmt": __version__}
    text = json.dumps({**head, "tiers": tiers, "cases": entries}, indent=1)
    manifest.write_bytes(text.encode() + b"\n")
    return manifest


def _is_manifest(path: Path) -> bool:
    return path.is_file() and _MANIFEST_FORMAT.encode() in path.read_bytes()[:100]
