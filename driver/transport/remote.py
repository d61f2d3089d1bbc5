"""A route on a server, as a RuntimeModel. It resends, reconnects and resolves again by itself."""

import logging
import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from ...core.columns import MAX_BYTES, pack
from ...core.errors import MotorpoolError, OverloadedError, RouteLostError, UnreachableError
from ...core.host.waiting import Waiter
from ...core.model import Result, RuntimeModel, unwrap
from ...core.rows import Prediction, PredictRequest, size_in_bytes
from ...core.specs import Array, Terms
from ...core.wire import codec, spec_codec
from ...core.wire.fields import Buffer
from ...core.wire.templates import ReplyTemplate, reply_template, request_template
from ...protos import policy_pb2 as pb
from .compression import compressed
from .endpoint import Endpoint
from .link import Encode, Link

log = logging.getLogger(__name__)

_RECONNECT_PAUSE_S = 0.05
_RESET_TIMEOUT_S = 5.0
_MAX_REPLY_TEMPLATES = 64


class RemoteModel(RuntimeModel):
    """It doesn't fuse: the server does the merging, so each predict goes out as it comes."""

    keeps_requests = False

    def __init__(self, link: Link, endpoint: Endpoint, terms: Terms, waiter: Waiter) -> None:
        self._link, self._endpoint, self._terms, self._waiter = link, endpoint, terms, waiter
        self._route_id = ""
        self._versions: Sequence[str] = ()
        """Of the last reply."""
        self._earlier_versions: set[str] = set()
        """Of all replies."""
        self._reply_templates: dict[int, ReplyTemplate | None] = {}
        """For the last reply of each size."""
        self._released = False
        self.alias = endpoint.model or ""

    @classmethod
    async def open(cls, address: str, endpoint: Endpoint, terms: Terms, waiter: Waiter) -> Self:
        model = cls(Link(address, endpoint, waiter), endpoint, terms, waiter)
        try:
            reply = await model._resolve(endpoint.timeout_s)
        except BaseException:
            model._link.close()
            raise
        model._route_id, model.alias = reply.route_id, reply.model
        model.spec = spec_codec.decode_model_spec(reply.spec)
        model.wants_history = reply.wants_history
        return model

    async def predict(self, request: PredictRequest) -> Prediction:
        (result,) = await self.predict_group([request])
        return unwrap(result)

    async def predict_group(self, requests: Sequence[PredictRequest]) -> list[Result]:
        if self._endpoint.compress is not None:
            requests = await compressed(requests, self.spec, self._endpoint.compress, self._waiter)
        start, route_id = time.monotonic(), self._route_id
        results = await self._send(route_id, requests, self._endpoint.timeout_s)
        for result in results:
            if not isinstance(result, Prediction):
                deadline = start + self._endpoint.timeout_s
                results = await self._retry(route_id, requests, results, deadline)
                break
        if self.spec.awaits_probe and any(isinstance(result, Prediction) for result in results):
            await self._learn_verdict()
        return results

    async def reset_adapter(self, episodes: Array) -> None:
        if not self._released:
            message = pb.ResetRequest(route_id=self._route_id, episode_ids=episodes.tobytes())
            timeout_s = min(self._endpoint.timeout_s, _RESET_TIMEOUT_S)
            await self._link.call("PolicyService/Reset", message.SerializeToString(), timeout_s)

    async def release_adapter(self, timeout_s: float) -> None:
        if self._released:
            return
        self._released = True
        try:
            await self._release(self._route_id, timeout_s)
        finally:
            self._link.close()

    async def _send(
        self, route_id: str, requests: Sequence[PredictRequest], timeout_s: float
    ) -> list[Result]:
        timeout_ms = math.ceil(timeout_s * 1000)
        if len(requests) == 1 and (packed := pack(requests[0])):
            layout, columns = packed
            template = request_template(layout, len(route := route_id.encode()), timeout_ms)
            parts, num_bytes = [template.write((route, *columns))], 0
            encode: Encode = lambda memory: parts  # noqa: E731
        else:
            encode = partial(codec.encode_stream_message, route_id, requests, timeout_ms)
            num_bytes = sum(map(size_in_bytes, requests))
        try:
            if self._released:
                raise RouteLostError("the connection is closed")
            data = await self._link.exchange(encode, num_bytes, timeout_s)
            if (known := self._reply_templates.get(len(data))) and (one := known.prediction(data)):
                self._versions = one.versions
                return [one]
            return self._decode(data)
        except MotorpoolError as error:
            return [error] * len(requests)

    def _decode(self, data: Buffer) -> list[Result]:
        """With protobuf. It also makes the template for the next such reply."""
        results = codec.decode_results(data)
        for one in results:
            if isinstance(one, Prediction):
                self._versions = one.versions
                self._earlier_versions.update(one.versions)
        match results:
            case [Prediction(actions, (), timing, usage, [version])] if len(data) < 2 * MAX_BYTES:
                if len(self._reply_templates) >= _MAX_REPLY_TEMPLATES:
                    self._reply_templates.clear()
                template = reply_template(actions, usage, version, timing.batch_rows)
                self._reply_templates[len(data)] = template
            case _:
                pass
        return results

    async def _retry(
        self,
        route_id: str,
        requests: Sequence[PredictRequest],
        results: list[Result],
        deadline: float,
    ) -> list[Result]:
        """Sends again what may yet succeed. A repeated step isn't taken twice."""
        retried = OverloadedError | RouteLostError | UnreachableError
        reachable_at = time.monotonic()
        while not self._released:
            again = [i for i, result in enumerate(results) if isinstance(result, retried)]
            errors = [results[i] for i in again]
            if not any(isinstance(error, UnreachableError) for error in errors):
                reachable_at = time.monotonic()
            pause_s = max(map(_pause_s, errors), default=math.inf)
            if time.monotonic() + pause_s > min(
                deadline, reachable_at + pause_s + self._endpoint.reconnect_s
            ):
                break
            await self._waiter.sleep(pause_s)
            remaining_s = max(deadline - time.monotonic(), 0.001)
            try:
                if any(isinstance(error, RouteLostError) for error in errors):
                    await self._resolve_again(route_id, remaining_s)
                route_id = self._route_id
                fresh = await self._send(route_id, [requests[i] for i in again], remaining_s)
            except MotorpoolError as error:
                if isinstance(error, RouteLostError):
                    return [error if i in again else result for i, result in enumerate(results)]
                fresh = [error] * len(again)
            for i, result in zip(again, fresh, strict=True):
                results[i] = result
        return results

    async def _learn_verdict(self) -> None:
        """Takes what the server's probe found into the spec. After a failure it is asked again."""
        message = pb.ListModelsRequest().SerializeToString()
        try:
            data = await self._link.call("PolicyService/ListModels", message, _RESET_TIMEOUT_S)
        except MotorpoolError as error:
            log.info("the model's spec is still as it was resolved: %s", error)
            return
        for model in pb.ListModelsResponse.FromString(data).models:
            if model.alias == self.alias:
                found = spec_codec.decode_model_spec(model.spec)
                self.spec = replace(
                    self.spec, reproducible=found.reproducible, findings=found.findings
                )

    async def _resolve_again(self, lost_route_id: str, timeout_s: float) -> None:
        """Stateless episodes carry on over the new route. The server reports the others as lost."""
        if self._route_id != lost_route_id:
            return
        reply = await self._resolve(timeout_s)
        version = reply.spec.version or None
        same = version in (self._versions or [self.spec.version]) or (
            version,
            self.spec.version,
        ) == (None, None)
        if same and self._route_id == lost_route_id:
            self._route_id = reply.route_id
            return
        await self._release(reply.route_id, timeout_s)
        if not same:
            raise RouteLostError(
                f"the route was lost, and {self._link.address} now serves another version of "
                f"{self.alias!r} ({version}). Connect again to use it"
            )

    async def _resolve(self, timeout_s: float) -> pb.ResolveResponse:
        spaces, playback = self._terms.spaces, self._terms.playback
        message = pb.ResolveRequest(
            model=self.alias,
            observations=spec_codec.encode_specs(
                spaces.observations
                and {key: replace(spec, bounds=None) for key, spec in spaces.observations.items()}
            ),
            actions=spec_codec.encode_specs(spaces.actions),
            horizon=playback.horizon,
            prefetch=playback.prefetch,
            ensemble=playback.ensemble,
            pin_version=self._terms.pin_version,
            earlier_versions=self._earlier_versions if len(self._earlier_versions) > 1 else (),
        )
        data = await self._link.call(
            "PolicyService/Resolve", message.SerializeToString(), timeout_s
        )
        reply = pb.ResolveResponse.FromString(data)
        self._link.consider(reply.unix_socket)
        return reply

    async def _release(self, route_id: str, timeout_s: float) -> None:
        message = pb.ReleaseRequest(route_id=route_id).SerializeToString()
        try:
            await self._link.call("PolicyService/Release", message, timeout_s)
        except MotorpoolError as error:
            log.info("the route is left to expire: %s", error)


def _pause_s(error: Result) -> float:
    if isinstance(error, OverloadedError):
        # With jitter, so that clients refused together don't return together.
        return max(error.retry_after_ms, 1) / 1000 * random.uniform(1, 1.5)
    return _RECONNECT_PAUSE_S if isinstance(error, UnreachableError) else 0.001
