"""Runs the named benchmarks, or all. Exits with 1 if a target is missed."""

import argparse
import importlib
import sys

from tests.support import released

from .contest import OPTIONS

SERVING = ("rollouts", "robots", "latency", "lanes", "cameras", "realtime", "startup", "wires")
NAMES = (*SERVING, "adapters", "prefetch", "results", "language", "manipulation")
ON_A_GPU = ("gpu", "gpu_passes")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = f"{', '.join(NAMES)}; serving for the first {len(SERVING)}; "
    choices += f"on a GPU, {' and '.join(ON_A_GPU)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=choices)
    parser.add_argument("--quick", action="store_true", help="serving takes one short turn")
    parser.add_argument("--no-peers", action="store_true", help="serving leaves the peers out")
    arguments = parser.parse_intermixed_args()
    OPTIONS.quick, OPTIONS.peers = arguments.quick, not arguments.no_peers
    names = [n for name in arguments.names for n in (SERVING if name == "serving" else [name])]
    if not released.AVAILABLE:
        sys.exit("The benchmarks need the released policies: see docs/development.md.")
    if unknown := set(names) - {*NAMES, *ON_A_GPU}:
        sys.exit(f"There is no benchmark {min(unknown)}. The choices are: {choices}")
    missed = 0
    for name in names or NAMES:
        for figure in importlib.import_module(f"{__package__}.{name}").run():
            print(figure, flush=True)
            missed += not figure.holds
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
