"""Released policies, which live outside the repository, and bundles that refer to them."""

import json
import os
from pathlib import Path

from .processes import ROOT

FOLDER = Path(os.environ.get("MOTORPOOL_POLICIES", ROOT.parent / "shared" / "policies"))
AVAILABLE = "MOTORPOOL_POLICIES" in os.environ or FOLDER.is_dir()
ACTIONS = {
    "holosoma_g1_fastsac": "action",
    "isaaclab_g1_velocity": "actions",
    "kinfer_gpr_walking": "actions",
    "mjlab_g1_velocity": "actions",
    "mlagents_hallway": "discrete_actions",
    "mlagents_visual3dball": "deterministic_continuous_actions",
    "playground_go1": "continuous_actions",
    "sb3_ppo_cartpole": "56",
    "sb3_sac_halfcheetah": "31",
    "sb3_trpo_ant": "53",
    "unitree_g1_lstm": "actions",
    "unitree_h1_lstm": "actions",
}
"""Each policy's folder, and its output with the action."""


def model(name):
    return FOLDER / name / "policy.onnx"


def write_bundle(folder, model_path, declarations=""):
    folder.mkdir(exist_ok=True)
    (folder / "policy.toml").write_text(f"model = {json.dumps(str(model_path))}\n{declarations}")
    return folder


def isaaclab_g1_bundle(folder):
    """History, scaling, joint order and the previous action, as its SOURCE.md gives them."""
    robot = json.loads((FOLDER / "isaaclab_g1_velocity" / "robot.json").read_text())
    order, pose = robot["joint_ids"], robot["default_joint_pos"]
    parts = [
        'from = "base/angular_velocity"\nsize = 3\nscale = 0.2',
        'from = "base/quaternion"\nsize = 4\nrotation = {from = "quat_wxyz", to = "gravity"}',
        'from = "command"\nsize = 3',
        f'from = "joints/position"\nsize = 29\nreorder = {order}\nsubtract = {pose}',
        f'from = "joints/velocity"\nsize = 29\nreorder = {order}\nscale = 0.05',
        "previous_action = true",
    ]
    text = "".join(f"[[inputs.obs.parts]]\n{part}\nhistory = 5\n\n" for part in parts)
    text += f"[action]\nscale = 0.25\noffset = {pose}\nplace = {order}\n"
    return write_bundle(folder, model("isaaclab_g1_velocity"), text)


def ant_bundle(folder, *, normalize=True):
    statistics = json.dumps(str(FOLDER / "sb3_trpo_ant" / "vecnormalize.json"))
    text = f"statistics = {statistics}\n"
    text += '[[inputs.input.parts]]\nfrom = "state"\nsize = 27\npad_to = 111\n'
    text += 'normalize = {method = "mean_std"}\nclip = [-10, 10]\n' * normalize
    return write_bundle(folder, model("sb3_trpo_ant"), text)
