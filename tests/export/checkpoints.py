"""Checkpoints that LeRobot itself saves, with seeded weights and statistics that matter."""

import json
import shutil

import huggingface_hub
import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors

VLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
STATE, ENV = "observation.state", "observation.environment_state"
TOP, WRIST = "observation.images.top", "observation.images.wrist"
TASKS = ["Pick up the café's mug.", "stack\n", "Put the red block on the blue one, and then " * 7]
FULL_SIZE = {
    "act": ({STATE: (14,), TOP: (3, 480, 640)}, {"action_size": 14}),
    "diffusion": ({STATE: (2,), "observation.image": (3, 96, 96)}, {"action_size": 2}),
    "smolvla": (
        {STATE: (6,), TOP: (3, 480, 640), WRIST: (3, 480, 640)},
        {"load_vlm_weights": True},
    ),
}
"""LeRobot's default networks, for the observations of ALOHA, PushT and SO-101."""
# The settings of a small policy of each type.
ACT = {"dim_model": 64, "dim_feedforward": 96, "n_encoder_layers": 2, "chunk_size": 6}
DIFFUSION = {"down_dims": (32, 64), "horizon": 8, "n_action_steps": 3}
SMOLVLA = {"chunk_size": 6, "n_action_steps": 3, "resize_imgs_with_padding": (128, 128)}


def write(folder, kind, shapes, *, action_size=6, renamed=None, **settings):
    """`shapes` has each observation's, and a camera's is (3, height, width)."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    kinds = {STATE: FeatureType.STATE, ENV: FeatureType.ENV}
    config = make_policy_config(
        kind,
        device="cpu",
        input_features={
            key: PolicyFeature(kinds.get(key, FeatureType.VISUAL), shape)
            for key, shape in shapes.items()
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (action_size,))},
        **({} if kind == "smolvla" else {"pretrained_backbone_weights": None}) | settings,
    )
    policy = get_policy_class(kind)(config)
    with torch.no_grad():  # Or every bias would be 0 and every norm's scale 1.
        for name, tensor in policy.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point() and "inv_freq" not in name:
                tensor += 0.1 * torch.rand_like(tensor) - 0.05
    shapes = shapes | {"action": (action_size,)}
    statistics = {key: _statistics(key, shape, rng) for key, shape in shapes.items()}
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    before.steps[0].rename_map = renamed or {}
    for part in (policy, before, after):
        part.save_pretrained(folder)
    return folder


def _statistics(key, shape, rng):
    if len(shape) == 3:
        mean, std = rng.uniform(0.3, 0.6, (3, 1, 1)), rng.uniform(0.2, 0.3, (3, 1, 1))
    else:
        mean, std = rng.normal(size=shape), rng.uniform(0.3, 1.5, shape)
    if key == STATE:
        mean[-1], std[-1] = 0.1, 0  # A joint that never moved.
    spans = {"min": -3, "max": 2.5, "q01": -2, "q99": 2.2, "q10": -1, "q90": 1.3, "mean": 0}
    entry = {name: mean + span * std for name, span in spans.items()} | {"std": std}
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in entry.items()}


def small_vlm(folder):
    """SmolVLM2's tokenizer and processor, for a far smaller network."""
    source = huggingface_hub.snapshot_download(VLM, allow_patterns=["*.json", "*.jinja"])
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"hidden_size": 96, "intermediate_size": 128, "head_dim": 16}
    config["text_config"] |= {"num_attention_heads": 6, "num_key_value_heads": 2}
    config["text_config"] |= {"num_hidden_layers": 6, "initializer_range": 0.1}
    config["vision_config"] |= {"hidden_size": 48, "intermediate_size": 64, "image_size": 128}
    config["vision_config"] |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def observation(shapes, rng, task=None):
    """As a robot gives it: images are uint8 and HWC, and the rest is float64."""
    values = {
        key: rng.integers(256, size=(*shape[1:], 3), dtype=np.uint8)
        if len(shape) == 3
        else rng.normal(size=shape)
        for key, shape in shapes.items()
    }
    values[STATE][-1] = 0.1
    return values | ({} if task is None else {"task": task})


class InProcess:
    """The checkpoint, run as LeRobot's own scripts run it."""

    def __init__(self, folder, *, float32=True):
        self.config = PreTrainedConfig.from_pretrained(folder)
        self.policy = get_policy_class(self.config.type).from_pretrained(folder)
        if float32:
            self.policy.float()
        self.before, self.after = make_pre_post_processors(self.config, folder)

    def act(self, observation, **options):
        from lerobot.policies.utils import prepare_observation_for_inference

        arrays = {
            key: values if values.dtype == np.uint8 else values.astype(np.float32)
            for key, values in observation.items()
            if key != "task"
        }
        with torch.inference_mode():
            batch = prepare_observation_for_inference(
                arrays, torch.device("cpu"), observation.get("task")
            )
            return self.after(self.policy.select_action(self.before(batch), **options))[0].numpy()
