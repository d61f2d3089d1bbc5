"""Requests that are alike, as one set of columns: decoded, checked and masked together."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.columns import Layout
from ..core.ids import EPISODE_ID
from ..core.rows import Prediction, PredictRequest, Timing, Usage
from ..core.specs import BYTES, Array
from .requests import Answers, Request

_IMAGE_FILES = (b"\xff\xd8\xff", b"\x89PNG")


class Group(NamedTuple):
    """Requests with one binding, layout and front, and their columns. A lone one needs neither."""

    requests: list[Request]
    layout: Layout | None = None
    columns: Sequence[Sequence[bytes]] = ()

    def part(self, rows: slice) -> "Group":
        return Group(self.requests[rows], self.layout, self.columns[rows])


def alike(requests: list[Request]) -> list[Group]:
    if len(requests) == 1:
        return [Group(requests)]
    groups: dict[Hashable, Any] = {}
    for request in requests:
        if (packed := request.packed()) is None:
            groups[request] = Group([request])
            continue
        group: Any = groups.get(key := (request.binding, packed[0], type(request)))
        if group is None:
            group = groups[key] = Group([], packed[0], [])
        group.requests.append(request)
        group.columns.append(packed[1])
    return [*groups.values()]


class Batch:
    def __init__(self, group: Group) -> None:
        """Raises MotorpoolError if any of them is malformed, or if two share an episode."""
        requests, layout, columns = group
        self.requests = requests
        self.binding, matched = requests[0].binding, requests[0].binding.matched
        rows = requests[0].rows() if layout is None else layout.merge(columns)
        self._episodes = rows.episodes
        self.rows: PredictRequest = matched.check(rows)
        if matched.spec.stateful:
            masks = b"".join([request.route.mask * request.num_rows for request in requests])
            self.rows.episodes = masked(self._episodes.tobytes(), masks)
        if matched.model.keeps_requests:
            self.rows = self.rows.owning()

    def answers(self, prediction: Prediction, pass_s: float, now: float) -> Answers:
        """From what the model gave. Raises BrokenReplyError."""
        prediction = self.binding.matched.finish(prediction, self._episodes)
        timing = prediction.timing
        if not timing.batch_rows:  # The model keeps no times of its own.
            timing = Timing(0.0, 0.0, pass_s, len(self._episodes))
            prediction = prediction._replace(timing=timing)
        queued_until = now - timing.adapt_s - timing.forward_s
        return Answers(prediction, self._usage(prediction), self.binding.version.id, queued_until)

    def _usage(self, prediction: Prediction) -> Usage:
        rows, frames, told = self.requests[0].num_rows, 0, prediction.usage
        for values in prediction.actions.values():
            frames = rows * values.shape[1]
        if len(self.requests) > 1:  # They have no text, or they wouldn't have been merged.
            return Usage(rows, frames)
        if told.input_tokens or told.output_tokens:
            return told._replace(rows=rows, frames=frames)
        text_bytes = 0
        for values in self.rows.observations.values():
            if values.dtype is BYTES:
                text_bytes += sum(len(v) for v in values.flat if not v.startswith(_IMAGE_FILES))
        return Usage(rows, frames, (text_bytes + 3) // 4, 0, text_bytes > 0)


def masked(episodes: bytes, masks: bytes) -> Array:
    """The ids that a model knows them by: each XORed with its route's mask."""
    words = np.frombuffer(episodes, np.uint64) ^ np.frombuffer(masks, np.uint64)
    return words.view(EPISODE_ID)
