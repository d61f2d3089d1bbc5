# pyright: basic, reportMissingImports=false
"""A checkpoint as LeRobot loads it, and its processors as a bundle's declarations."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lerobot.configs import FeatureType, PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors

from ....adapters.bundle.manifest import read_json
from ....core.errors import InvalidInputError, PolicyError, nearest

ACTION, STATE = "action", "observation.state"
STATISTICS = "statistics.json"

_PROCESSORS = ("policy_preprocessor.json", "policy_postprocessor.json")
_STEPS = {
    "rename_observations_processor",
    "to_batch_processor",
    "device_processor",
    "normalizer_processor",
    "unnormalizer_processor",
    "smolvla_new_line_processor",
    "tokenizer_processor",
}
_RANGES = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}


class Trained:
    """A LeRobot policy and its processors, in float32 on the CPU whatever it was saved in."""

    def __init__(self, folder: Path, cameras: Sequence[str]) -> None:
        _check_processors(folder)
        self.config = config = PreTrainedConfig.from_pretrained(folder)
        if config.use_peft:
            raise PolicyError(f"{folder} is a PEFT adapter: merge it into its base policy first")
        # The checkpoint has every weight, so nothing need be fetched to start from.
        unfetched = {"pretrained_backbone_weights": None, "load_vlm_weights": False}
        for name, value in (unfetched | {"device": "cpu", "compile_model": False}).items():
            if hasattr(config, name):
                setattr(config, name, value)
        policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
        self.policy = policy.float().eval().requires_grad_(False)
        on_cpu = {"device_processor": {"device": "cpu", "float_dtype": None}}
        self.before, self.after = make_pre_post_processors(
            config, folder, preprocessor_overrides=on_cpu, postprocessor_overrides=on_cpu
        )
        renaming = self.step("RenameObservationsProcessorStep")
        self._raw_keys = {new: old for old, new in renaming.rename_map.items()} if renaming else {}
        self.cameras = self._cameras(cameras)
        self.statistics: dict[str, Any] = {}
        """The entries for the statistics file. `part` and `action` add those that they name."""

    def step(self, kind: str) -> Any:
        """The processor step of this class, or None."""
        steps = (*self.before.steps, *self.after.steps)
        return next((step for step in steps if type(step).__name__ == kind), None)

    @property
    def vectors(self) -> list[str]:
        """The keys of the robot's state and then the env's, where the policy has them."""
        features = self.config.input_features
        env = [key for key, feature in features.items() if feature.type is FeatureType.ENV]
        return [STATE] * (STATE in features) + env[:1]

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple((self.config.input_features | self.config.output_features)[key].shape)

    def raw_key(self, key: str) -> str:
        """What the robot calls a feature."""
        return self._raw_keys.get(key, key)

    def part(self, key: str) -> dict[str, Any]:
        """The part that gives a feature as the network takes it."""
        part: dict[str, Any] = {"from": self.raw_key(key)}
        if key in self.cameras:
            part["image"] = {"model_layout": "chw", "range": [0, 1]}
        else:
            # A value that never varied is divided by 1e-8, so LeRobot's rounding matters.
            part |= {"size": self.shape(key)[0], "round_to": "float32"}
        return part | self._normalisation("normalize", self.step("NormalizerProcessorStep"), key)

    def action(self) -> dict[str, Any]:
        return self._normalisation("unnormalize", self.step("UnnormalizerProcessorStep"), ACTION)

    def _normalisation(self, name: str, step: Any, key: str) -> dict[str, Any]:
        if step is None or key not in step.features or key not in step.stats:
            return {}
        mode, only = step.norm_map.get(step.features[key].type), step.normalize_observation_keys
        if mode in (None, "IDENTITY") or (only is not None and key not in {*only, ACTION}):
            return {}
        names = _RANGES.get(mode.value, ("mean", "std"))
        first, second = (step.stats[key][name].astype(float).ravel() for name in names)
        if mode.value not in _RANGES:
            self.statistics[key] = {"mean": first.tolist(), "std": second.tolist()}
            return {name: {"method": "mean_std", "key": key, "epsilon": step.eps}}
        second = second + step.eps * (first == second)
        self.statistics[key] = {"min": first.tolist(), "max": second.tolist()}
        return {name: {"method": "min_max", "key": key, "epsilon": 0}}

    def _cameras(self, chosen: Sequence[str]) -> list[str]:
        """The cameras to export. A fine-tuned SmolVLA's config still lists all of its base model's,
        so by default these are the ones that the robot's cameras were renamed to.
        """
        keys = [*self.config.image_features]
        if self.config.type != "smolvla":
            return keys
        by_name = {self.raw_key(key): key for key in keys if ".empty_camera_" not in key}
        if unknown := set(chosen) - by_name.keys():
            raise InvalidInputError(f"--camera {min(unknown)!r}: {nearest(min(unknown), by_name)}")
        renamed = [name for name, key in by_name.items() if name != key]
        return [key for name, key in by_name.items() if name in (chosen or renamed or by_name)]


def input_name(key: str) -> str:
    """What a graph calls a feature. It needs no quotes in policy.toml."""
    return re.sub(r"\W", "_", key.removeprefix("observation."))


def _check_processors(folder: Path) -> None:
    """Refuses unknown steps before LeRobot reads them, as a step may import any class."""
    for name in _PROCESSORS:
        if not (folder / name).exists():
            raise PolicyError(
                f"{folder} has no {name}. For an older checkpoint, LeRobot's own "
                "`python -m lerobot.processor.migrate_policy_normalization` writes it"
            )
        for step in read_json(folder / name)["steps"]:
            if (kind := step.get("registry_name") or step.get("class")) not in _STEPS:
                raise PolicyError(f"{folder / name}: the step {kind!r} isn't implemented")
