"""Requests that are alike, as one set of columns: decoded, checked and masked together."""

from collections.abc import Hashable, Sequence

import numpy as np

from ..core.columns import Packed
from ..core.ids import EPISODE_ID
from ..core.rows import Prediction, PredictRequest, Timing, Usage
from ..core.specs import BYTES, Array
from .requests import Answers, Request

_IMAGE_FILES = (b"\xff\xd8\xff", b"\x89PNG")


def alike(requests: Sequence[Request]) -> list[list[tuple[Request, Packed | None]]]:
    """Sorts them into those that have one binding, layout and front."""
    if len(requests) == 1:
        return [[(requests[0], None)]]
    groups: dict[Hashable, list[tuple[Request, Packed | None]]] = {}
    for request in requests:
        packed = request.packed()
        key = (request.binding, packed.layout, type(request)) if packed else request
        groups.setdefault(key, []).append((request, packed))
    return [*groups.values()]


class Batch:
    def __init__(self, group: Sequence[tuple[Request, Packed | None]]) -> None:
        """Raises MotorpoolError if any of them is malformed, or if two share an episode."""
        self.requests = requests = [request for request, _ in group]
        first, packed = group[0]
        self.binding, matched = first.binding, first.binding.matched
        if packed is None or len(group) == 1:
            rows = first.rows()
        else:
            rows = packed.layout.merge([packed.columns for _, packed in group if packed])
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
