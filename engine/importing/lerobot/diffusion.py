# pyright: basic, reportMissingImports=false
"""Diffusion Policy, as a graph that encodes the observations and one that takes a step."""

from pathlib import Path
from typing import Any

import torch

from ...denoiser import NOISE
from .graphs import BATCH, write_graph
from .trained import ACTION, Trained, input_name


def export(trained: Trained, out: Path) -> dict[str, Any]:
    config, history = trained.config, trained.config.n_obs_steps
    keys = [*trained.vectors[:1], *trained.cameras, *trained.vectors[1:]]
    examples = {input_name(key): torch.zeros(BATCH, history, *trained.shape(key)) for key in keys}
    encoder, step = _Encoder(trained, keys), _Step(trained.policy.diffusion)
    write_graph(encoder, examples, ["condition"], out / "encoder.onnx")

    shape = (BATCH, config.horizon, *trained.shape(ACTION))
    inputs = {"sample": torch.zeros(shape), "step": torch.tensor([0])}
    inputs["condition"] = encoder(*examples.values())
    if step.stochastic:
        inputs[NOISE] = torch.zeros(shape)
    write_graph(step, inputs, ["next"], out / "step.onnx")
    parts = {input_name(key): trained.part(key) | {"history": history} for key in keys}
    return {
        "model": "step.onnx",
        "horizon": min(config.n_action_steps, config.horizon - history + 1),
        # The sample begins at the oldest observation's step.
        "denoiser": {
            "encoder": "encoder.onnx",
            "steps": len(step.times),
            "first_frame": history - 1,
        },
        "inputs": {
            name: {"parts": [part]} for name, part in (parts | {NOISE: {"noise": "normal"}}).items()
        },
        "action": trained.action(),
    }


class _Encoder(torch.nn.Module):
    def __init__(self, trained: Trained, keys: list[str]) -> None:
        super().__init__()
        model, own = trained.policy.diffusion, trained.config.use_separate_rgb_encoder_per_camera
        cameras = {
            key: model.rgb_encoder[index] if own else model.rgb_encoder
            for index, key in enumerate(trained.cameras)
        }
        self.encoders = torch.nn.ModuleList(cameras.get(key, torch.nn.Identity()) for key in keys)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        features = [
            encode(steps.flatten(0, 1)) for encode, steps in zip(self.encoders, inputs, strict=True)
        ]
        joined = torch.cat(features, dim=1)
        return joined.reshape(-1, inputs[0].shape[1] * joined.shape[1])


class _Step(torch.nn.Module):
    """The network, and then DDPM's or DDIM's update."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.unet, self.config, schedule = model.unet, model.config, model.noise_scheduler
        self.stochastic = self.config.noise_scheduler_type == "DDPM"
        schedule.set_timesteps(model.num_inference_steps)
        self.times = torch.nn.Buffer(schedule.timesteps.clone())
        # The share of the sample's variance that is signal, before each step and after it.
        now = schedule.alphas_cumprod[schedule.timesteps]
        after = torch.cat([now[1:], torch.ones(1)])
        if self.stochastic:
            lost = 1 - now / after
            update = [
                after.sqrt() * lost / (1 - now),
                (now / after).sqrt() * (1 - after) / (1 - now),
                ((1 - after) / (1 - now) * lost).sqrt(),
            ]
        else:
            update = [after.sqrt(), torch.zeros_like(now), (1 - after).sqrt()]
        self.weights = torch.nn.Buffer(torch.stack([now.sqrt(), (1 - now).sqrt(), *update], dim=1))

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        sample, step, condition, *drawn = inputs
        signal, spread, of_clean, of_sample, of_noise = self.weights[step].unbind(1)
        output = self.unet(sample, self.times[step].expand(sample.shape[0]), global_cond=condition)
        if self.config.prediction_type == "epsilon":
            clean, noise = (sample - spread * output) / signal, output
        else:
            clean, noise = output, (sample - signal * output) / spread
        if self.config.clip_sample:
            clean = clean.clamp(-self.config.clip_sample_range, self.config.clip_sample_range)
        return of_clean * clean + of_sample * sample + of_noise * (drawn[0] if drawn else noise)
