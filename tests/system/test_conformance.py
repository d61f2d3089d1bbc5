"""Every RuntimeModel passes the one suite."""

import pytest

from motorpool.adapters.spaces.matched import MatchedModel
from motorpool.core import MockModel, Playback, Spaces
from motorpool.core.conformance import CHECKS
from motorpool.driver import connect_async
from motorpool.engine import load_policy

from ..support import graphs
from ..support.released import write_bundle

each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)

REMEMBERING = """
[[inputs.obs.parts]]
from = "state"
size = 3
history = 2
stride = 2
[[inputs.obs.parts]]
previous_action = true
[[inputs.obs.parts]]
noise = "normal"
size = 2
"""
ACCUMULATING = """
inputs.obs.shape = [2]
inputs.total = {shape = [2], state = "sum"}
"""


MAKERS = {
    "mock": lambda models, folder: MockModel(chunk=3),
    "feed-forward": lambda models, folder: load_policy(models / "mlp.onnx"),
    "recurrent": lambda models, folder: load_policy(models / "lstm.onnx"),
    "bundle": lambda models, folder: load_policy(
        write_bundle(folder, graphs.lstm(folder / "m.onnx", 10), REMEMBERING)
    ),
    "python": lambda models, folder: load_policy("tests.support.toys:doubler"),
    "python bundle": lambda models, folder: load_policy(
        write_bundle(folder, "tests.support.toys:accumulator", ACCUMULATING)
    ),
    "matched": lambda models, folder: MatchedModel(
        load_policy(models / "lstm.onnx"), Spaces(), Playback()
    ),
}


@each_check
@pytest.mark.parametrize("kind", MAKERS)
async def test_in_process(kind, check, models, tmp_path):
    await check(MAKERS[kind](models, tmp_path))


@each_check
@pytest.mark.parametrize("alias", ["mock", "mlp", "lstm"])
async def test_client(alias, check, server, transport):
    async with connect_async(server.address, model=alias, transport=transport) as policy:
        await check(policy.model)


@each_check
async def test_replicas(check, server):
    async with connect_async([server.address] * 2, model="lstm") as policy:
        await check(policy.model)


class SwapsRows(MockModel):
    async def predict(self, request):
        prediction = await super().predict(request)
        return prediction._replace(actions={k: v[::-1] for k, v in prediction.actions.items()})


class SharesState(MockModel):
    async def predict(self, request):
        if len(request) == 1 and request.steps[0] == 0:
            await self.release_adapter(0)
        return await super().predict(request)


class NeverForgets(MockModel):
    async def reset_adapter(self, episodes):
        pass


@pytest.mark.parametrize("broken", [SwapsRows, SharesState, NeverForgets])
async def test_the_suite_catches_a_broken_model(broken):
    async def run_all():
        for check in CHECKS:
            await check(broken())

    with pytest.raises(AssertionError):
        await run_all()
