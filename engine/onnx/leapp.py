"""Checks the first values that LEAPP saves for a graph's state, in a file beside it."""

from collections.abc import Collection
from pathlib import Path

from ...core.errors import PolicyError


def check_starts_at_zero(model: Path, state: Collection[str]) -> None:
    """Raises PolicyError if LEAPP's own runtime would start one of these inputs at other values."""
    for path in sorted(model.parent.glob("*_initial_values.safetensors")) if state else ():
        from safetensors.numpy import load_file

        try:
            saved = load_file(path)
        except Exception as error:
            raise PolicyError(
                f"{path}, with the state's first values, can't be read: {error}"
            ) from None
        for key, values in saved.items():
            if (name := key.rpartition("/")[2]) in state and values.any():
                raise PolicyError(
                    f"state starts at zero, but {path} starts {name!r} at other values. Export it "
                    "with state that is zero at the first step. If those values are only left "
                    f'over from tracing, put this in policy.toml:\n[inputs."{name}"]\n'
                    f'state = "{name.removesuffix("_in")}_out"'
                )
