"""The most CPU time and memory that the hostile files of under 1 MiB take, by operation."""

import sys
import tempfile
from pathlib import Path

from harness import describe_machine, print_table

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.safety.costly import COSTLY
from tests.support import capped

OPERATIONS = ("load", "open", "verify")


def main() -> None:
    costs: dict[str, dict[str, capped.Cost]] = {operation: {} for operation in OPERATIONS}
    with tempfile.TemporaryDirectory() as folder, capped.server() as measure:
        path = Path(folder, "hostile.pt")
        for label, (make, *_) in COSTLY.items():
            path.write_bytes(make())
            for operation in OPERATIONS:
                costs[operation][label] = measure(operation, path)
    rows = []
    for operation, by_label in costs.items():
        seconds, slowest = max((cost.seconds, label) for label, cost in by_label.items())
        mib, largest = max((cost.mib, label) for label, cost in by_label.items())
        rows.append([operation, f"{seconds:.2f} s ({slowest})", f"{mib:.0f} MiB ({largest})"])
    print(f"{len(COSTLY)} files on {describe_machine()}\n")
    print_table(["Operation", "Most CPU time", "Most memory"], rows)


if __name__ == "__main__":
    main()
