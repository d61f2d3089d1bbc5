# pyright: basic, reportMissingImports=false
"""Records what LeRobot's own pipeline does, and seals a bundle only if it does the same."""

import json
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tomli_w
import torch

from ....adapters.bundle.folder import MANIFEST, PAIRS, Bundle
from ....adapters.observations import noise
from ....core.errors import PolicyError
from ....core.nesting import to_array
from ....core.specs import UNNAMED, Array, Tensors
from ...assembly import load_bundle
from ...denoiser import NOISE
from ...pairs import Pairs
from .trained import STATISTICS, Trained

_TASKS = ("Put the red cube in the bowl.", "open the drawer")


def seal(trained: Trained, manifest: dict[str, Any], out: Path) -> None:
    (out / STATISTICS).write_text(json.dumps(trained.statistics, indent=2), encoding="utf-8")
    text = tomli_w.dumps(manifest | {"statistics": STATISTICS})
    (out / MANIFEST).write_text(text, encoding="utf-8")
    bundle = Bundle.open(out)
    policy, profile = load_bundle(bundle, "cpu", check=False)
    assert policy.spec.chunk is not None
    pairs = _record(trained, policy.spec.chunk)
    try:
        pairs.verify(policy, profile)
        pairs.first_steps().verify(policy, profile, together=True)
    except PolicyError as error:
        raise PolicyError(f"the export differs from LeRobot: {error}") from None
    pairs.save(out / PAIRS)
    bundle.write_profile(profile, pairs=True)


def _record(trained: Trained, frames: int) -> Pairs:
    """Records two short episodes, of which the first fills the history. Every load replays them."""
    steps = np.array([*range(trained.config.n_obs_steps), 0])
    seeds, observations = np.cumsum(steps == 0, dtype=np.uint64), _observations(trained, len(steps))
    trained.config.n_action_steps = frames
    chunks: list[Array] = []
    for row, step in enumerate(steps):
        if step == 0:
            trained.policy.reset()
        batch = trained.before({key: _as_lerobot(v[row]) for key, v in observations.items()})
        with torch.no_grad():
            chunk = _chunk(trained, batch, seeds[row : row + 1], steps[row : row + 1])
        chunks.append(trained.after(chunk)[0].numpy())
    return Pairs(steps, seeds, observations, {UNNAMED: np.stack(chunks)})


def _observations(trained: Trained, count: int) -> Tensors:
    rng, observations = np.random.default_rng(0), dict[str, Array]()
    for key in trained.vectors:
        known = trained.statistics.get(key, {})
        if "min" in known:
            values = rng.uniform(known["min"], known["max"], (count, *trained.shape(key)))
        else:
            values = rng.normal(
                known.get("mean", 0), known.get("std", 1), (count, *trained.shape(key))
            )
        observations[trained.raw_key(key)] = values.astype(np.float32)
    for key in trained.cameras:
        _, height, width = trained.shape(key)
        blocks = rng.integers(256, size=(count, height // 7 + 1, width // 7 + 1, 3), dtype=np.uint8)
        observations[trained.raw_key(key)] = blocks.repeat(7, 1).repeat(7, 2)[:, :height, :width]
    if tokenizing := trained.step("TokenizerProcessorStep"):
        observations[tokenizing.task_key] = to_array("", [_TASKS[i % 2] for i in range(count)])
    return observations


def _as_lerobot(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    tensor = torch.tensor(value)[None]
    return tensor.permute(0, 3, 1, 2) / 255 if tensor.dtype == torch.uint8 else tensor


def _chunk(trained: Trained, batch: dict[str, Any], seed: Array, step: Array) -> torch.Tensor:
    policy, config = trained.policy, trained.config

    def drawn(*shape: int) -> torch.Tensor:
        stream = f"inputs.{NOISE}.parts[0]"
        return torch.tensor(noise.draw("normal", stream, seed, step, np.prod(shape).item())).view(
            shape
        )

    if config.type == "act":
        return policy.predict_action_chunk(batch)
    if config.type == "smolvla":
        return policy.predict_action_chunk(
            batch, noise=drawn(1, config.chunk_size, config.max_action_dim)
        )
    count = 1 + policy.diffusion.num_inference_steps * (config.noise_scheduler_type == "DDPM")
    first, *later = drawn(count, 1, config.horizon, *config.action_feature.shape)
    # Only select_action keeps the history, and it gives the rest of a chunk through its queue.
    with mock.patch("diffusers.schedulers.scheduling_ddpm.randn_tensor", side_effect=later):
        frames = [policy.select_action(batch, noise=first), *policy._queues["action"]]
    policy._queues["action"].clear()
    return torch.stack(frames, dim=1)
