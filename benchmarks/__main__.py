"""Runs the named benchmarks, or all. Exits with 1 if a target is missed."""

import importlib
import sys

from tests.support import released

NAMES = (
    "rollouts",
    "lanes",
    "robots",
    "adapters",
    "prefetch",
    "results",
    "language",
    "manipulation",
)


def main(names: list[str]) -> None:
    if not released.AVAILABLE:
        sys.exit("The benchmarks need the released policies: see docs/development.md.")
    if unknown := set(names) - set(NAMES):
        sys.exit(f"There is no benchmark {min(unknown)}. The choices are: {', '.join(NAMES)}")
    missed = 0
    for name in names or NAMES:
        for figure in importlib.import_module(f"{__package__}.{name}").run():
            print(figure, flush=True)
            missed += not figure.holds
    sys.exit(missed > 0)


if __name__ == "__main__":
    main(sys.argv[1:])
