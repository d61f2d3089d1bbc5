"""Imported policies, through a real server, against LeRobot's own pipeline."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from lerobot.configs import NormalizationMode

from motorpool.adapters.observations.noise import draw
from motorpool.core.errors import PolicyError
from motorpool.driver import connect
from motorpool.engine import load_policy
from motorpool.engine.importing import import_checkpoint

from ..support.processes import ROOT, Server, motorpool
from . import checkpoints
from .checkpoints import ACT, DIFFUSION, ENV, SMOLVLA, STATE, TASKS, TOP, WRIST, InProcess

pytestmark = pytest.mark.timeout(900)

STEPS, EPISODES = 8, 3
CAMERAS = {STATE: (5,), TOP: (3, 96, 128), WRIST: (3, 96, 128)}
SIDE = "observation.images.side"


def normalised_by(mode):
    modes = {"VISUAL": "MEAN_STD", "STATE": mode, "ENV": mode, "ACTION": mode}
    return {"normalization_mapping": {k: NormalizationMode(v) for k, v in modes.items()}}


CASES = {
    "act": ("act", CAMERAS, ACT | {"n_action_steps": 3}),
    "act on a dilated ResNet-50, with odd sizes": (
        "act",
        {STATE: (5,), TOP: (3, 75, 101), WRIST: (3, 64, 50)},
        ACT
        | {"n_action_steps": 2, "vision_backbone": "resnet50"}
        | {"replace_final_stride_with_dilation": True},
    ),
    "act, ensembled, with no camera": (
        "act",
        {STATE: (5,), ENV: (7,)},
        ACT
        | {"n_action_steps": 1, "temporal_ensemble_coeff": 0.01, "pre_norm": True}
        | normalised_by("QUANTILE10"),
    ),
    "diffusion": ("diffusion", CAMERAS, DIFFUSION),
    "diffusion by DDIM, resized and cropped": (
        "diffusion",
        CAMERAS | {ENV: (7,)},
        DIFFUSION
        | {"noise_scheduler_type": "DDIM", "num_inference_steps": 10, "prediction_type": "sample"}
        | {"n_obs_steps": 3, "resize_shape": (72, 80), "crop_ratio": 0.9, "use_group_norm": True}
        | {"use_separate_rgb_encoder_per_camera": False, "use_film_scale_modulation": False}
        | normalised_by("QUANTILES"),
    ),
    "smolvla": ("smolvla", CAMERAS, SMOLVLA | {"num_vlm_layers": 4}),
    "smolvla, fine-tuned on fewer cameras": (
        "smolvla",
        {STATE: (5,), TOP: (3, 200, 150), WRIST: (3, 96, 128)},
        SMOLVLA
        | {"renamed": {SIDE: TOP}, "empty_cameras": 1, "pad_language_to": "max_length"}
        | {"num_vlm_layers": 6, "num_expert_layers": 2, "self_attn_every_n_layers": -1}
        | {"num_steps": 4},
    ),
    "smolvla, with self-attention and marked images": (
        "smolvla",
        CAMERAS,
        SMOLVLA
        | {"num_vlm_layers": 2, "attention_mode": "self_attn", "add_image_special_tokens": True},
    ),
}


def saved(folder, name):
    kind, shapes, settings = CASES[name]
    if kind == "smolvla":
        settings = settings | {"vlm_model_name": checkpoints.small_vlm(folder / "vlm")}
    return checkpoints.write(folder / "checkpoint", kind, shapes, **settings)


def lerobot_actions(folder, episodes):
    """Each episode alone, given the noise that its seed and step make."""
    reference, actions = InProcess(folder), []
    config = reference.config
    for seed, episode in enumerate(episodes):
        reference.policy.reset()
        for step, observation in enumerate(episode):
            if config.type == "act":
                actions.append(reference.act(observation))
                continue
            shape = (
                (1, 1, config.chunk_size, config.max_action_dim)
                if config.type == "smolvla"
                else (1 + 100 * (config.noise_scheduler_type == "DDPM"), 1, config.horizon, 6)
            )
            keys = np.array([seed], np.uint64), np.array([step])
            noise = draw("normal", "inputs.noise.parts[0]", *keys, int(np.prod(shape)))
            first, *later = torch.tensor(noise).view(shape)
            with mock.patch("diffusers.schedulers.scheduling_ddpm.randn_tensor", side_effect=later):
                actions.append(reference.act(observation, noise=first))
    return np.reshape(actions, (len(episodes), len(episodes[0]), -1))


def served_differences(folder, bundle, episodes):
    """From LeRobot's actions: alone, as lanes that start at different times, and as clients."""
    expected = lerobot_actions(folder, episodes)
    # The server is of the project's own environment, which has no torch.
    program = [ROOT / ".venv/bin/motorpool"]
    with (
        Server(bundle, program=program) as server,
        connect(server.address, timeout_s=600) as policy,
    ):

        def alone(seed):
            with policy.episode(seed=seed) as episode:
                return [episode.act(observation) for observation in episodes[seed]]

        got = {"alone": [alone(seed) for seed in range(len(episodes))]}
        with ThreadPoolExecutor(len(episodes)) as pool:
            got["clients"] = list(pool.map(alone, range(len(episodes))))

        horizon, seeds = policy.spec.horizon, list(range(len(episodes)))
        got["lanes"] = [[] for _ in episodes]
        with policy.lanes(len(episodes), seeds=seeds) as lanes:
            for tick in range(len(episodes[0]) + horizon):
                if tick == horizon:  # From here, each batch has rows at different steps.
                    lanes.restart(np.arange(len(episodes)) == 0, seeds=[0])
                    got["lanes"][0].clear()
                now = [
                    e[min(len(g), len(e) - 1)] for e, g in zip(episodes, got["lanes"], strict=True)
                ]
                actions = lanes.act({key: np.array([o[key] for o in now]) for key in now[0]})
                for lane, action in zip(got["lanes"], actions, strict=True):
                    lane.append(action)
        got["lanes"] = [lane[: len(episodes[0])] for lane in got["lanes"]]
    assert expected.std(axis=0).mean() > 0.01, "the episodes' actions must differ to show a mix-up"
    return {way: np.abs(np.array(actions) - expected).max() for way, actions in got.items()}


def random_episodes(kind, shapes, count, steps):
    rng, tasks = np.random.default_rng(1), itertools.cycle(TASKS if kind == "smolvla" else [None])
    return [
        [checkpoints.observation(shapes, rng, task) for _ in range(steps)]
        for task in itertools.islice(tasks, count)
    ]


@pytest.mark.parametrize("name", CASES)
def test_served_actions_are_lerobots(tmp_path, name):
    kind, shapes, settings = CASES[name]
    folder = saved(tmp_path, name)
    assert motorpool("import", folder, "--out", tmp_path / "bundle").startswith("wrote")
    if "renamed" in settings:
        shapes = {STATE: shapes[STATE], SIDE: shapes[TOP]}
    differences = served_differences(
        folder, tmp_path / "bundle", random_episodes(kind, shapes, EPISODES, STEPS)
    )
    print(name, {way: f"{difference:.1e}" for way, difference in differences.items()})
    assert max(differences.values()) < 1e-4


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("small"), "act, ensembled, with no camera")


def changed(checkpoint, folder, name, change):
    path = shutil.copytree(checkpoint, folder / "changed") / name
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path.parent


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda c: c.update(n_encoder_layers=3), "Missing key"),
        ("config.json", lambda c: c.update(use_peft=True), "PEFT adapter"),
        (
            "policy_preprocessor.json",
            lambda c: c["steps"].append({"class": "mine.Step", "config": {}}),
            "'mine.Step' isn't implemented",
        ),
    ],
)
def test_what_would_differ_from_lerobot_is_refused(tmp_path, small, name, change, message):
    with pytest.raises(PolicyError, match=message):
        import_checkpoint(str(changed(small, tmp_path, name, change)), tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["changed"]


def test_each_load_proves_the_bundle_against_lerobots_pairs(tmp_path, small):
    import_checkpoint(str(small), bundle := tmp_path / "bundle")
    assert load_policy(bundle).spec.findings["pairs"]["difference"] < 1e-4
    assert not any(str(ROOT).encode() in file.read_bytes() for file in bundle.iterdir())
    text = (bundle / "policy.toml").read_text()
    (bundle / "policy.toml").write_text(text.replace("epsilon = 0", "epsilon = 0.01"))
    assert "doesn't reproduce recorded pair" in motorpool("record", bundle, "--replace", code=1)


def test_the_example_serves_a_checkpoint_as_it_is(tmp_path):
    folder, episodes = saved(tmp_path, "act"), random_episodes("act", CAMERAS, 1, STEPS)
    options = {"cwd": ROOT / "examples" / "lerobot", "env": {"CHECKPOINT": str(folder)}}
    with (
        Server("any_policy:make", **options) as server,
        connect(server.address) as policy,
        policy.episode() as episode,
    ):
        actions = [episode.act(observation) for observation in episodes[0]]
    np.testing.assert_allclose(actions, lerobot_actions(folder, episodes)[0], atol=1e-5)
