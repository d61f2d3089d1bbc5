"""motorpool compare"""

from dataclasses import asdict
from json import dumps
from pathlib import Path

from ..driver import results
from ..driver.results.wording import describe_comparison
from .output import show


def compare(run_a: Path, run_b: Path, /, *, json: bool = False) -> None:
    """Say whether run B is better than run A, from their episodes paired by seed.

    Parameters
    ----------
    run_a
        A folder that `motorpool rollout --out` wrote.
    run_b
        Another.
    json
        Print JSON.
    """
    comparison = results.compare(run_a, run_b)
    if json:
        print(dumps(asdict(comparison), indent=2))
    else:
        show([f"A is {run_a}, B is {run_b}.", *describe_comparison(comparison)])
