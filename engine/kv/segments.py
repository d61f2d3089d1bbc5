"""What prefill takes: a source of segments, each text or rows of embeddings."""

import abc
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ...core.specs import Array


@dataclass(frozen=True, eq=False)
class Text:
    tokens: Sequence[int] | Array
    bidirectional: bool = False
    """One block, in which every cell attends to every other."""
    input: Hashable | None = None
    """The image or recording that it belongs to."""

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, eq=False)
class Embeddings:
    rows: Array
    """[cells, hidden]. The prefix cache matches them by their values and positions."""
    bidirectional: bool = False
    input: Hashable | None = None

    def __len__(self) -> int:
        return len(self.rows)


Segment: TypeAlias = Text | Embeddings


@dataclass(frozen=True, eq=False)
class Deferred:
    """A segment of a known length, which is made only once its prompt has been admitted."""

    num_cells: int
    make: Callable[[], Segment]
    input: Hashable | None = None

    def __len__(self) -> int:
        return self.num_cells


class SegmentSource(abc.ABC):
    """A prompt's segments. Their total size, its quote, is known before any is encoded, so a prompt
    that doesn't fit is refused at no cost.
    """

    num_segments: int
    num_cells: int
    """The exact total of the segments' lengths."""
    input_cells: Mapping[Hashable, int]
    """The cells of each image or recording, for reporting progress."""

    @abc.abstractmethod
    def segment(self, index: int) -> Segment:
        """Called in order, each time once the segment before is finished with, so that one buffer
        may serve them all.
        """

    def fill_positions(self, index: int, base: int, positions: Array) -> None:
        """Fills int64[sections, cells] for a segment of embeddings, with `base` or more. The next
        segment's base is one past the largest. By default they count up, as text's always do.
        """
        positions[:] = base + np.arange(positions.shape[1])


class Segments(SegmentSource):
    """A source for segments that are at hand, or deferred."""

    def __init__(self, *segments: Segment | Deferred) -> None:
        self._segments = segments
        self.num_segments, self.num_cells = len(segments), sum(map(len, segments))
        totals = Counter[Hashable]()
        for segment in segments:
            if segment.input is not None:
                totals[segment.input] += len(segment)
        self.input_cells = totals

    def segment(self, index: int) -> Segment:
        segment = self._segments[index]
        return segment.make() if isinstance(segment, Deferred) else segment
