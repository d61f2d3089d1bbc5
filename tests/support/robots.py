"""MuJoCo robots for the released policies, built as each one's SOURCE.md describes.

The reward is the forward velocity in the base frame after the first 2 s, scaled so that the return
of a 10 s episode is its mean.
"""

import asyncio
import functools
import json

import gymnasium
import mujoco
import numpy as np
from gymnasium.spaces import Box, Dict

from motorpool.driver import connect_async

from . import released

STEPS, SETTLING = 500, 100
COMMAND = np.array([1.0, 0.0, 0.0])


def _box(size):
    return Box(-np.inf, np.inf, (size,), np.float64)


@functools.cache
def _scene(name):
    return mujoco.MjModel.from_xml_path(str(released.FOLDER / name))


class _Robot(gymnasium.Env):
    def __init__(self, scene, observation_space):
        self.model = _scene(scene)
        self.data = mujoco.MjData(self.model)
        self.observation_space, self.action_space = observation_space, _box(self.model.nu)

    def reset(self, *, seed=None, options=None):
        mujoco.mj_resetData(self.model, self.data)
        self._pose()
        self.data.qpos[7:] += np.random.default_rng(seed).uniform(-0.05, 0.05, self.model.nu)
        mujoco.mj_forward(self.model, self.data)
        self.steps, self.action, self.height = 0, np.zeros(self.model.nu), self.data.qpos[2]
        return self._observe(), {}

    def step(self, action):
        self._drive(action)
        self.steps, self.action = self.steps + 1, action
        fell = bool(self._rotation()[2, 2] < 0.5 or self.data.qpos[2] < self.height / 2)
        speed = (self._rotation().T @ self.data.qvel[:3])[0]
        reward = speed / (STEPS - SETTLING) * (self.steps > SETTLING)
        return self._observe(), reward, fell, self.steps == STEPS, {"is_success": not fell}

    def _pose(self):
        pass

    def _rotation(self):
        matrix = np.empty(9)
        mujoco.mju_quat2Mat(matrix, self.data.qpos[3:7])
        return matrix.reshape(3, 3)


class Go1(_Robot):
    SPEED = 1.024
    """In m/s: what its policy's SOURCE.md reports."""

    def __init__(self):
        super().__init__("playground_go1/scene_nomesh.xml", _box(48))
        self.default = self.model.key("home").qpos[7:]

    def _pose(self):
        mujoco.mj_resetDataKeyframe(self.model, self.data, self.model.key("home").id)

    def _drive(self, action):
        self.data.ctrl = self.default + 0.5 * action
        mujoco.mj_step(self.model, self.data, 5)

    def _observe(self):
        data, down = self.data, -self.data.site("imu").xmat[6:]
        sensors = data.sensor("local_linvel").data, data.sensor("gyro").data
        joints = data.qpos[7:] - self.default, data.qvel[6:]
        return np.concatenate([*sensors, down, *joints, self.action, COMMAND])


class G1(_Robot):
    SPEED = 0.915
    DEFAULT = np.tile([-0.1, 0, 0, 0.3, -0.2, 0], 2)
    KP, KD = np.tile([100, 100, 100, 150, 40, 40], 2), np.tile([2, 2, 2, 4, 2, 2], 2)

    def __init__(self):
        super().__init__("unitree_g1_lstm/scene.xml", _box(47))

    def _drive(self, action):
        target, data = self.DEFAULT + 0.25 * action, self.data
        for _ in range(10):
            data.ctrl = self.KP * (target - data.qpos[7:]) - self.KD * data.qvel[6:]
            mujoco.mj_step(self.model, data)

    def _observe(self):
        data, phase = self.data, 2 * np.pi * self.steps * 0.02 / 0.8
        base = data.qvel[3:6] * 0.25, -self._rotation()[2], COMMAND * [2, 2, 0.25]
        joints = data.qpos[7:] - self.DEFAULT, data.qvel[6:] * 0.05
        return np.concatenate([*base, *joints, self.action, [np.sin(phase), np.cos(phase)]])


class RawG1(_Robot):
    """It sends one raw step in the scene's joint order, and takes joint targets."""

    SPEED = 0.939

    def __init__(self):
        base = Dict(angular_velocity=_box(3), quaternion=_box(4))
        joints = Dict(position=_box(29), velocity=_box(29))
        super().__init__(
            "isaaclab_g1_velocity/scene.xml", Dict(base=base, joints=joints, command=_box(3))
        )
        self.robot = json.loads((released.FOLDER / "isaaclab_g1_velocity/robot.json").read_text())
        model, stiffness = self.model, np.array(self.robot["stiffness"])
        model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1] = stiffness, -stiffness
        model.dof_damping[6:], model.actuator_ctrllimited[:] = self.robot["damping"], 0
        model.opt.integrator, model.opt.timestep = mujoco.mjtIntegrator.mjINT_IMPLICITFAST, 0.002

    def _pose(self):
        self.data.qpos[2] = 0.79
        self.data.qpos[7:][self.robot["joint_ids"]] = self.robot["default_joint_pos"]

    def _drive(self, action):
        self.data.ctrl = action
        mujoco.mj_step(self.model, self.data, 10)

    def _observe(self):
        qpos, qvel = self.data.qpos.copy(), self.data.qvel.copy()
        return {
            "base": {"angular_velocity": qvel[3:6], "quaternion": qpos[3:7]},
            "joints": {"position": qpos[7:], "velocity": qvel[6:]},
            "command": COMMAND,
        }


async def walk(address, alias, robot, count):
    """Robots that start at different times. Gives each one's speed, and the largest batch."""
    under_way, largest_batch = [asyncio.Event() for _ in range(count)], 0

    async def one(seed):
        nonlocal largest_batch
        if seed:
            await under_way[seed - 1].wait()
        env, total = robot(), 0.0
        observation, _ = env.reset(seed=seed)
        transport = ("auto", "grpc")[seed % 2]
        async with (
            connect_async(address, model=alias, transport=transport) as policy,
            policy.episode() as episode,
        ):
            for step in range(STEPS):
                observation, reward, fell, _, _ = env.step(await episode.act(observation))
                assert not fell
                total += reward
                largest_batch = max(largest_batch, episode.last_reply.timing.batch_rows)
                if step == 2 + seed % 5:
                    under_way[seed].set()
        return total

    speeds = await asyncio.gather(*map(one, range(count)))
    return speeds, largest_batch
