"""What a rollout found: its folder, statistics, comparisons and report."""

from .compare import Comparison, compare
from .folder import Run, read_run
from .records import EpisodeResult

__all__ = ["Comparison", "EpisodeResult", "Run", "compare", "read_run"]
