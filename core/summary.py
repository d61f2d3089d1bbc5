"""A model's spec as JSON values, for `motorpool inspect` and the HTTP listing."""

from typing import Any

from .specs import BYTES, ModelSpec, Specs


def summarize(spec: ModelSpec) -> dict[str, Any]:
    return {
        "version": spec.version,
        "observations": _tensors(spec.observations),
        "actions": _tensors(spec.actions),
        "chunk": spec.chunk,
        "horizon": spec.horizon,
        "ensemble": spec.ensemble,
        "stateful": spec.stateful,
        "recurrent": spec.recurrent,
        "samples": spec.seeded or not (spec.reproducible or spec.awaits_probe),
        "reproducible": spec.reproducible,
        **spec.findings,
    }


def _tensors(specs: Specs | None) -> list[dict[str, Any]] | None:
    if specs is None:
        return None
    return [
        {
            "name": name,
            "dtype": "bytes" if spec.dtype == BYTES else spec.dtype.name,
            "shape": list(spec.shape),
            **{
                flag: getattr(spec, flag)
                for flag in ("optional", "history", "image", "squashed")
                if getattr(spec, flag)
            },
        }
        for name, spec in specs.items()
    ]
