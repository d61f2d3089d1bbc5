"""The intake, the loop and the ledger, with a model whose passes the test releases one by one."""

import asyncio
import weakref

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from motorpool import core
from motorpool.core import MockModel, Prediction, PredictRequest, RowFault, Spaces
from motorpool.core.model import as_error
from motorpool.core.specs import Terms
from motorpool.driver.spaces import to_specs
from motorpool.engine import load_policy
from motorpool.service.dispatch import Dispatch
from motorpool.service.limits import Limits

from ..support.waiting import until


class Gated(MockModel):
    fuses_predicts = True

    def __init__(self):
        super().__init__()
        self.groups = []
        self.passes, self.began, self.permits = [], asyncio.Event(), asyncio.Semaphore(0)

    async def predict_group(self, requests):
        self.passes.append(sum(map(len, requests)))
        self.groups.append(requests)
        self.began.set()
        await self.permits.acquire()
        return await super().predict_group(requests)

    def open(self):
        for _ in range(100):
            self.permits.release()


def rows(count, step=0, episodes=None):
    episodes = core.new_episode_ids(count) if episodes is None else episodes
    return PredictRequest(episodes, np.full(count, step), {"x": np.zeros((count, 1))})


class Service:
    def __init__(self, model=None, spaces=None, **limits):
        self.model, self.dispatch = model or Gated(), Dispatch(Limits(**limits))
        self.dispatch.serve("m", self.model)
        self.route = self.dispatch.resolve("m", Terms(spaces or Spaces()), "test").id

    async def submit(self, request, timeout_s=None, route=None):
        """Returns once the request is queued."""
        task = asyncio.create_task(self.dispatch.predict(route or self.route, request, timeout_s))
        await asyncio.sleep(0)
        return task

    async def busy(self):
        task = await self.submit(rows(1))
        await self.model.began.wait()
        return task

    def metric(self, name, **labels):
        return self.dispatch.metrics.registry.get_sample_value(f"motorpool_{name}", labels)


async def test_a_lone_request_goes_at_once_and_those_behind_it_merge_up_to_the_limit():
    service = Service(max_batch_rows=10)
    tasks = [await service.busy(), *[await service.submit(rows(3)) for _ in range(5)]]
    assert service.metric("queue_rows") == 16
    service.model.open()
    await asyncio.gather(*tasks)
    assert service.model.passes == [1, 9, 6]


async def test_thousands_of_lanes_and_a_single_robot_dont_starve_each_other():
    service = Service(max_queue_rows=3 * 4096 + 1)
    tasks = [await service.busy(), *[await service.submit(rows(4096)) for _ in range(3)]]
    with pytest.raises(core.OverloadedError, match="max-queue-rows") as caught:
        await (await service.submit(rows(100)))
    assert caught.value.retry_after_ms > 0
    tasks.append(await service.submit(rows(1)))
    service.model.open()
    await asyncio.gather(*tasks)
    assert service.model.passes == [1, 1, 4096, 4096, 4096]


async def test_expired_and_cancelled_requests_never_reach_the_model():
    service = Service()
    first = await service.busy()
    expiring, cancelled, kept = [
        await service.submit(rows(n), t) for n, t in ((2, 0.01), (3, None), (4, None))
    ]
    cancelled.cancel()
    with pytest.raises(core.DeadlineExceededError):
        await expiring
    service.model.open()
    await asyncio.gather(first, kept)
    assert service.model.passes == [1, 4]
    for outcome, count in {"ok": 2, "cancelled": 1, "deadline_exceeded": 1}.items():
        assert service.metric("responses_total", model="m", outcome=outcome) == count
    assert service.metric("requests_total", model="m") == 4


async def test_accepted_requests_survive_an_unload():
    service = Service()
    accepted = [await service.busy(), await service.submit(rows(2))]
    unloading = asyncio.create_task(service.dispatch.unload("m"))
    await asyncio.sleep(0)
    with pytest.raises(core.UnknownModelError):
        await (await service.submit(rows(1)))
    service.model.open()
    assert [reply.usage.rows for reply in await asyncio.gather(*accepted)] == [1, 2]
    await unloading
    assert service.metric("live_episodes") == 0


async def test_a_live_episode_is_never_evicted_for_a_new_one():
    service = Service(MockModel(), max_episodes=3, max_request_rows=5)
    live = rows(3)
    await (await service.submit(live))
    for count, error, limit in (
        (1, core.OverloadedError, "max-episodes"),
        (4, core.TooLargeError, "max-episodes"),
        (6, core.TooLargeError, "max-request-rows"),
    ):
        with pytest.raises(error, match=limit):
            await (await service.submit(rows(count)))
    assert not (await (await service.submit(rows(3, 1, live.episodes)))).faults
    await service.dispatch.reset(service.route, live.episodes[:1])
    assert not (await (await service.submit(rows(1)))).faults


async def test_idle_episodes_expire_and_then_their_route():
    service = Service(MockModel())
    ids = core.new_episode_ids(2)
    await (await service.submit(rows(2, 0, ids)))
    for step in (1, 2):
        service.dispatch.expire_idle()
        await (await service.submit(rows(1, step, ids[:1])))
    reply = await (
        await service.submit(PredictRequest(ids, np.array([3, 1]), rows(2).observations))
    )
    assert [(fault.row, type(fault.error)) for fault in reply.faults] == [
        (1, core.EpisodeLostError)
    ]
    for _ in range(2):
        service.dispatch.expire_idle()
    assert service.metric("routes") == service.metric("live_episodes") == 0


class Canned(core.RuntimeModel):
    def __init__(self, reply):
        self._reply = reply

    async def predict(self, request):
        return self._reply


@pytest.mark.parametrize(
    "reply",
    [
        Prediction({"": np.zeros((1, 1), int)}),
        Prediction({"": np.zeros((3, 1), int)}),
        Prediction({"": np.zeros((2, 0), int)}),
        Prediction({"": np.zeros((2, 1, 2), int)}),
        Prediction({"": np.zeros((2, 1))}),
        Prediction({"other": np.zeros((2, 1), int)}),
        Prediction({}),
        Prediction({"": np.zeros((2, 1), int)}, [RowFault(2, core.BackendFailedError(""))]),
    ],
    ids=[
        "missing row",
        "extra row",
        "no frames",
        "shape",
        "type",
        "name",
        "nothing",
        "stray fault",
    ],
)
async def test_a_reply_that_breaks_the_contract_is_a_backend_fault(reply):
    service = Service(Canned(reply), Spaces(actions=to_specs(Discrete(3))))
    with pytest.raises(core.BrokenReplyError):
        await (await service.submit(rows(2)))


@pytest.mark.usefixtures("no_collector")
async def test_a_replaced_model_is_freed_once_its_last_episode_ends(models):
    service = Service(load_policy(models / "lstm.onnx"))
    old, running = weakref.ref(service.model), core.new_episode_ids(1)
    await (await service.submit(PredictRequest(running, np.array([0]), {"": np.zeros((1, 4))})))
    service.model = load_policy(models / "lstm2.onnx")
    service.dispatch.serve("m", service.model)
    assert old() is not None
    await service.dispatch.reset(service.route, running)
    await asyncio.to_thread(until, lambda: old() is None, 2)


def test_a_models_error_of_several_lines_keeps_its_first_and_its_last():
    error = as_error(RuntimeError("An operation failed.\n  File 'model.py'\nShapes don't match\n"))
    assert str(error).endswith("RuntimeError: An operation failed. ... Shapes don't match")


async def test_requests_that_are_alike_reach_the_model_as_one_whoever_sent_them():
    service = Service()
    first = await service.busy()
    routes = [service.dispatch.resolve("m", Terms(), "test").id for _ in range(20)]
    same_id = core.new_episode_ids(1)
    tasks = [await service.submit(rows(1, 0, same_id), route=route) for route in routes[:2]]
    tasks += [await service.submit(rows(1), route=route) for route in routes[2:]]
    service.model.open()
    assert not any(reply.faults for reply in await asyncio.gather(first, *tasks))
    assert service.model.passes == [1, 20]
    assert len(service.model.groups[-1]) <= 5  # Halved only around the id that came twice.
    assert service.metric("live_episodes") == 21


class Picky(Gated):
    """It refuses a whole request for one value."""

    async def predict(self, request):
        if request.observations["x"].any():
            raise core.InvalidInputError("too large")
        return await super().predict(request)


async def test_one_clients_error_is_not_shared_with_those_merged_with_it():
    service = Service(Picky())
    first = await service.busy()
    negative, refused = rows(1, -1), rows(1)
    refused.observations["x"][:] = 1
    tasks = [await service.submit(r) for r in (rows(1), negative, rows(1), refused, rows(1))]
    service.model.open()
    results = await asyncio.gather(first, *tasks, return_exceptions=True)
    failed = [isinstance(result, core.InvalidInputError) for result in results]
    assert failed == [False, False, True, False, True, False]
    assert service.metric("live_episodes") == 4


async def test_a_reset_waits_for_the_step_that_would_make_state_again():
    service = Service()
    first, queued = await service.busy(), await service.submit(request := rows(1))
    resetting = service.dispatch.reset(service.route, request.episodes)
    await asyncio.sleep(0)
    service.model.open()
    await asyncio.gather(first, queued, resetting)
    assert len(service.model._episodes) == service.metric("live_episodes") == 1


class Counting(core.RuntimeModel):
    """Stateless. Its action is its version's number."""

    def __init__(self, number, **spec):
        self.spec = core.ModelSpec(version=str(number), stateful=False, seeded=False, **spec)
        self.releases = 0

    async def predict(self, request):
        return Prediction({"": np.full((len(request), 1), float(self.spec.version))})

    async def release_adapter(self, timeout_s):
        self.releases += 1


async def answers(service, episodes, steps):
    request = PredictRequest(episodes, np.array(steps), rows(len(steps)).observations)
    reply = await (await service.submit(request))
    lost = {fault.row for fault in reply.faults if type(fault.error) is core.EpisodeLostError}
    return [None if row in lost else reply.actions[""][row, 0] for row in range(len(steps))]


@pytest.mark.parametrize("how", ["unload", "expiry"])
@pytest.mark.parametrize(("number", "expected"), [(1, 1), (2, None)])
async def test_an_episode_that_was_dropped_never_goes_on_with_other_weights(how, number, expected):
    service, ids = Service(Counting(1)), core.new_episode_ids(3)
    assert await answers(service, ids[:1], [0]) == [1]
    if how == "unload":
        await service.dispatch.unload("m")
    else:
        for step in range(2):
            service.dispatch.expire_idle()
            await answers(service, ids[2:], [step])
    service.dispatch.serve("m", Counting(number))
    assert await answers(service, ids[:2], [1, 0]) == [expected, number]
    assert await answers(service, ids[:1], [2]) == [expected]


async def test_a_model_is_released_once_nothing_holds_it_and_at_shutdown():
    first, second, third = map(Counting, (1, 2, 3))
    service, ids = Service(first), core.new_episode_ids(2)
    await answers(service, ids[:1], [0])
    assert service.dispatch.serve("m", second).finishing_episodes == 1
    assert await answers(service, ids, [1, 0]) == [1, 2]
    assert first.releases == 0
    await service.dispatch.reset(service.route, ids[:1])
    service.dispatch.serve("m", third)
    await asyncio.sleep(0)
    assert [model.releases for model in (first, second, third)] == [1, 0, 0]
    await service.dispatch.close()
    assert [model.releases for model in (first, second, third)] == [1, 1, 1]


async def test_a_replacement_names_the_routes_that_stay_behind():
    service = Service(Counting(1))
    service.dispatch.resolve("m", Terms(pin_version=True), "a rollout")
    assert service.dispatch.serve("m", Counting(2)).staying == [("a rollout", "1", "it is pinned")]
    staying = service.dispatch.serve("m", Counting(3, chunk=2)).staying
    assert staying[0] == ("test", "2", "it would need other requests")
    assert await answers(service, core.new_episode_ids(1), [0]) == [2]
    assert service.dispatch.serve("m", Counting(1)).staying == []
