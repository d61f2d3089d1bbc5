# pyright: basic, reportMissingImports=false
"""SmolVLA: its VLM as a checkpoint for the KV core, and its action expert as a denoiser."""

import json
import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ....core.errors import PolicyError
from ...denoiser import NOISE
from ...kv.weights import PROJECTIONS
from ...text.checkpoint import CONFIG
from .expert import ROPE_THETA, Encoder, Step
from .graphs import BATCH, write_graph
from .trained import ACTION, STATE, Trained, input_name

_NUM_CELLS = 16_384


def export(trained: Trained, out: Path) -> dict[str, Any]:
    config, model = trained.config, trained.policy.model
    _check(trained)
    _write_vlm(trained, out)
    text = model.vlm_with_expert.config.text_config
    shape = (model.vlm_with_expert.num_vlm_layers, 2 * text.num_key_value_heads, 48, text.head_dim)
    prefix = {"cells": torch.zeros(BATCH, *shape), "lengths": torch.full([BATCH], 40)}
    encoder, step = Encoder(model), Step(model)
    write_graph(encoder, prefix, encoder.names, out / "encoder.onnx", varying={"cells": 3})

    inputs = {
        "sample": torch.zeros(BATCH, config.chunk_size, config.max_action_dim),
        "step": torch.tensor([0]),
        **dict(zip(encoder.names, encoder(*prefix.values()), strict=True)),
    }
    write_graph(step, inputs, ["next"], out / "step.onnx", varying=encoder.widths)

    parts = {input_name(key): [_camera(trained, key)] for key in trained.cameras}
    parts["state"] = [trained.part(STATE)]
    parts[NOISE] = [{"noise": "normal"}]
    return {
        "model": "step.onnx",
        "horizon": config.n_action_steps,
        "decoder": {"num_cells": _NUM_CELLS},
        "prompt": _prompt(trained, math.sqrt(text.hidden_size)),
        "denoiser": {"encoder": "encoder.onnx", "steps": config.num_steps},
        "inputs": {name: {"parts": listed} for name, listed in parts.items()},
        "action": {"slice": [0, *trained.shape(ACTION)], **trained.action()},
    }


def _check(trained: Trained) -> None:
    config = trained.config
    side = trained.policy.model.vlm_with_expert.config.vision_config.image_size
    for unimplemented, why in (
        (config.adapt_to_pi_aloha, "adapt_to_pi_aloha"),
        (config.rtc_config is not None and config.rtc_config.enabled, "rtc_config"),
        (
            config.empty_cameras and config.add_image_special_tokens,
            "special tokens for empty cameras",
        ),
        (
            list(config.resize_imgs_with_padding or ()) != [side, side],
            f"images not resized to {side}",
        ),
        (not trained.cameras, "a policy with no camera"),
    ):
        if unimplemented:
            raise PolicyError(f"for SmolVLA, this isn't implemented: {why}")


def _write_vlm(trained: Trained, out: Path) -> None:
    model = trained.policy.model
    both = model.vlm_with_expert
    config = both.config.to_dict() | {"architectures": ["SmolVLMModel"], "_name_or_path": ""}
    config["text_config"] |= {
        "num_hidden_layers": both.num_vlm_layers,
        "rope_parameters": {"rope_theta": ROPE_THETA},
    }
    (out / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    tokenizer = trained.step("TokenizerProcessorStep").input_tokenizer
    (out / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")

    tensors = both.vlm.model.state_dict(prefix="model.")
    # LeRobot pads the state with zeros, so the weight's later columns can be dropped.
    tensors[f"{PROJECTIONS}state.weight"] = model.state_proj.weight[:, : trained.shape(STATE)[0]]
    tensors[f"{PROJECTIONS}state.bias"] = model.state_proj.bias
    safetensors.torch.save_file(
        {name: _narrowest(tensor.contiguous()) for name, tensor in tensors.items()},
        out / "model.safetensors",
    )


def _narrowest(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in bfloat16 if that is lossless, as it is for most saved weights."""
    return tensor.bfloat16() if torch.equal(tensor.bfloat16().float(), tensor) else tensor


def _camera(trained: Trained, key: str) -> dict[str, Any]:
    part = trained.part(key)
    if "normalize" in part:
        raise PolicyError("for SmolVLA, normalising images by statistics isn't implemented")
    part["image"] |= {
        "resize": [*trained.config.resize_imgs_with_padding],
        "fit": "pad",
        "anchor": "bottom_right",
        "interpolation": "bilinear_no_antialias",
        "range": [-1, 1],
    }
    return part


def _prompt(trained: Trained, scale: float) -> list[dict[str, Any]]:
    """Padding and empty cameras are masked and take no position, so they are simply left out."""
    block: list[dict[str, Any]] = []
    for key in trained.cameras:
        image = {"image": input_name(key), "scale": scale}
        around = "<fake_token_around_image>"
        marked = [{"text": f"{around}<global-img>"}, image, {"text": around}]
        block += marked if trained.config.add_image_special_tokens else [image]
    tokenizing = trained.step("TokenizerProcessorStep")
    task = {"from": tokenizing.task_key, "scale": scale}
    if trained.step("NewLineTaskProcessorStep"):
        task["ends_with"] = "\n"
    if tokenizing.truncation:
        from_left = tokenizing.input_tokenizer.truncation_side == "left"
        task["keep_last" if from_left else "keep_first"] = tokenizing.max_length
    state = {"state": "state", "size": trained.shape(STATE)[0], "projection": "state"}
    return [*(segment | {"bidirectional": True} for segment in (*block, task)), state]
