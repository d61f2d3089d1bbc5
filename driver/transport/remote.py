"""A route on a server, as a RuntimeModel. It resends, reconnects and resolves again by itself."""

import logging
import math
import os
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from ...core.columns import MAX_BYTES, pack
from ...core.errors import (
    BrokenReplyError,
    MotorpoolError,
    OverloadedError,
    RouteLostError,
    UnreachableError,
)
from ...core.host.waiting import Waiter
from ...core.model import RuntimeModel, unwrap
from ...core.rows import Prediction, PredictRequest, size_in_bytes
from ...core.specs import Array, Terms
from ...core.wire import codec, spec_codec
from ...core.wire.fields import Buffer
from ...core.wire.shared import MIN_REQUEST_BYTES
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
        """For each size of reply that has come twice running."""
        self._last_size = 0
        self._released = False
        self._opened_in = os.getpid()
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
        """It sends again what may yet succeed. A repeated step isn't taken twice."""
        if (compress := self._endpoint.compress) is not None:
            request = await compressed(request, self.spec, compress, self._waiter)
        timeout_s, start, retries = self._endpoint.timeout_s, time.monotonic(), None
        while True:
            route_id = self._route_id
            try:
                if self._released:
                    raise RouteLostError("the connection is closed")
                message, num_bytes = self._encode(route_id, request, timeout_s)
                prediction = self._decode(await self._link.exchange(message, num_bytes, timeout_s))
                break
            except (OverloadedError, RouteLostError, UnreachableError) as error:
                retries = retries or _Retries(start + timeout_s, self._endpoint.reconnect_s)
                timeout_s = await self._recover(error, route_id, retries)
        self._versions = prediction.versions
        if self.spec.awaits_probe:
            await self._learn_verdict()
        return prediction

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
            if os.getpid() == self._opened_in:  # A forked child only borrows the route.
                await self._release(self._route_id, timeout_s)
        finally:
            self._link.close()

    def _encode(
        self, route_id: str, request: PredictRequest, timeout_s: float
    ) -> tuple[bytes | Encode, int]:
        """The message, or what makes a large one; and the size of a large one's arrays."""
        timeout_ms = math.ceil(timeout_s * 1000)
        if (packed := pack(request, MIN_REQUEST_BYTES - 1)) is None:
            encode = partial(codec.encode_stream_message, route_id, [request], timeout_ms)
            return encode, size_in_bytes(request)
        template = request_template(packed[0], len(route := route_id.encode()), timeout_ms)
        return template.write((route, *packed[1])), 0

    def _decode(self, data: Buffer) -> Prediction:
        if (known := self._reply_templates.get(len(data))) and (one := known.prediction(data)):
            return one
        if len(results := codec.decode_results(data)) != 1:
            raise BrokenReplyError(f"the server gave {len(results)} results for one request")
        actions, faults, timing, usage, versions = prediction = unwrap(results.pop())
        self._earlier_versions.update(versions)
        repeated, self._last_size = len(data) == self._last_size, len(data)
        if repeated and not faults and len(versions) == 1 and len(data) <= MAX_BYTES:
            if len(self._reply_templates) >= _MAX_REPLY_TEMPLATES:
                self._reply_templates.clear()
            template = reply_template(actions, usage, versions[0], timing.batch_rows)
            self._reply_templates[len(data)] = template
        return prediction

    async def _recover(self, error: MotorpoolError, route_id: str, retries: "_Retries") -> float:
        """Waits, and resolves again if the route was lost. Returns the time that is left."""
        lost = isinstance(error, RouteLostError)
        while not self._released and (pause_s := retries.pause_s(error)) is not None:
            await self._waiter.sleep(pause_s)
            try:
                if lost:
                    await self._resolve_again(route_id, retries.left_s())
                return retries.left_s()
            except (OverloadedError, UnreachableError) as again:
                error = again
        raise error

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


class _Retries:
    """Decides whether one predict is tried again, and when."""

    def __init__(self, deadline: float, reconnect_s: float) -> None:
        self._deadline, self._reconnect_s = deadline, reconnect_s
        self._reached_at = time.monotonic()

    def left_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)

    def pause_s(self, error: MotorpoolError) -> float | None:
        """None once there is no time for another try."""
        now, pause_s = time.monotonic(), _RECONNECT_PAUSE_S
        if not isinstance(error, UnreachableError):
            self._reached_at, pause_s = now, 0.001
        if isinstance(error, OverloadedError):
            # With jitter, so that clients refused together don't return together.
            pause_s = max(error.retry_after_ms, 1) / 1000 * random.uniform(1, 1.5)
        given_up = now > self._reached_at + self._reconnect_s or now + pause_s > self._deadline
        return None if given_up else pause_s
