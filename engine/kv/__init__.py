"""The KV core: one pool of cells, shared prefixes, and a scheduler that batches sequences."""

from .core import KvCore, KvSequence
from .segments import Deferred, Embeddings, Segment, Segments, SegmentSource, Text

__all__ = [
    "Deferred",
    "Embeddings",
    "KvCore",
    "KvSequence",
    "Segment",
    "SegmentSource",
    "Segments",
    "Text",
]
