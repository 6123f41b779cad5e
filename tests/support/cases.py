"""Where the repository and the specification's cases are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
CASES = ROOT / "spec" / "cases"
VALID_CASES = CASES / "valid"


def case(name):
    return VALID_CASES / f"{name}.pt"


def cases(*tiers, validity="valid"):
    return [path for tier in tiers for path in sorted((CASES / validity / tier).glob("*.pt"))]


def case_id(path):
    return f"{path.parent.name}/{path.stem}"
