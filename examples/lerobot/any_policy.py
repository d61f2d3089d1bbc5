"""Serves a LeRobot checkpoint of any type in PyTorch, for those that can't be imported.

    CHECKPOINT=lerobot/pi0_base motorpool serve any_policy:make

Run it in this folder, with motorpool's `cpu` or `gpu` extra and LeRobot installed. Clients send
the checkpoint's own keys. A folder must be the one with config.json, such as pretrained_model.

Rows of many episodes share each call, so this is for a policy that reads only the present step.
Its noise is torch's own, which an episode's seed doesn't fix.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors

Arrays = dict[str, np.ndarray]


def make() -> Callable[[Arrays], Arrays]:
    checkpoint = os.environ["CHECKPOINT"]
    config = PreTrainedConfig.from_pretrained(checkpoint)
    if config.n_obs_steps != 1:
        raise ValueError("this policy reads past steps: declare them as history in a policy.toml")
    policy = get_policy_class(config.type).from_pretrained(checkpoint)
    on_device = {"device_processor": {"device": config.device}}
    before, after = make_pre_post_processors(config, checkpoint, preprocessor_overrides=on_device)

    @torch.inference_mode()
    def predict(observations: Arrays) -> Arrays:
        policy.reset()  # Nothing may carry over from another call's episodes.
        batch = before({key: as_lerobot(values) for key, values in observations.items()})
        return {"action_chunk": after(policy.predict_action_chunk(batch)).float().numpy()}

    predict.horizon = config.n_action_steps
    return predict


def as_lerobot(values: np.ndarray) -> Any:
    if values.dtype == object:
        return [text.decode() for text in values]
    tensor = torch.from_numpy(values)
    return tensor.permute(0, 3, 1, 2) / 255 if values.dtype == np.uint8 else tensor.float()
