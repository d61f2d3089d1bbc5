"""The manual's own examples of Python policies, on TorchScript files."""

import asyncio
import re
import sys

import numpy as np
import pytest
import torch

from motorpool.core import UnsupportedError
from motorpool.engine import load_policy

from ..support import released
from ..support.local import connection, play
from ..support.processes import ROOT

SEEN = np.random.default_rng(0).normal(size=(20, 5, 47)).astype(np.float32)


class Walker(torch.nn.Module):
    """An LSTM that keeps its state in buffers, for one row."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(47, 64), torch.nn.Linear(64, 12)
        self.register_buffer("hidden_state", torch.zeros(1, 1, 64))
        self.register_buffer("cell_state", torch.zeros(1, 1, 64))

    def forward(self, x):
        y, (h, c) = self.lstm(x[None], (self.hidden_state, self.cell_state))
        self.hidden_state[:] = h
        self.cell_state[:] = c
        return self.head(y[0])


def from_the_manual(start):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / "policies.md").read_text(), re.S)
    (block,) = [block for block in blocks if block.startswith(start)]
    return block


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("motorpool.core.host.factories._bundle_modules", {})
    for name in ("mine", "walker"):
        (tmp_path / f"{name}.py").write_text(from_the_manual(f"# {name}.py"))
    yield tmp_path
    for name in ("mine", "walker"):
        sys.modules.pop(name, None)


@pytest.fixture(params=["made", pytest.param("released", marks=pytest.mark.released)])
def recurrent(request):
    if request.param == "released":
        return torch.jit.load(released.FOLDER / "unitree_g1_lstm" / "motion.pt")
    torch.manual_seed(0)
    return torch.jit.script(Walker())


def test_a_recurrent_file_is_refused_as_a_plain_callable(folder, recurrent):
    recurrent.save(folder / "policy.pt")
    with pytest.raises(UnsupportedError, match="remembers between calls"):
        play(load_policy("mine:load"), 0 * SEEN[0])


def test_the_way_out_gives_each_lane_what_the_file_gives_alone(folder, recurrent):
    recurrent.save(folder / "motion.pt")
    (folder / "policy.toml").write_text(from_the_manual('model = "walker:load"'))
    policy = load_policy(folder)
    assert policy.spec.reproducible
    assert policy.spec.findings["batched"]

    async def in_lanes():
        async with connection(policy).lanes(SEEN.shape[1]) as lanes:
            return np.array([await lanes.act(rows) for rows in SEEN])

    for lane, actions in enumerate(asyncio.run(in_lanes()).swapaxes(0, 1)):
        alone = torch.jit.load(folder / "motion.pt")
        with torch.inference_mode():
            expected = [alone(torch.from_numpy(row[None]))[0].numpy() for row in SEEN[:, lane]]
        np.testing.assert_allclose(actions, expected, atol=1e-5)


class Gaussian(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


@pytest.mark.parametrize(
    ("last", "reproducible", "batched"),
    [
        (torch.nn.Tanh(), True, True),
        (Gaussian(), False, True),
        (torch.nn.Softmax(dim=0), True, False),
    ],
)
def test_a_feed_forward_file_is_served_as_what_it_is(folder, last, reproducible, batched):
    torch.manual_seed(0)
    torch.jit.script(torch.nn.Sequential(torch.nn.Linear(47, 12), last)).save(folder / "policy.pt")
    play(policy := load_policy("mine:load"), SEEN[0])
    assert (policy.spec.reproducible, policy.spec.findings["batched"]) == (reproducible, batched)
