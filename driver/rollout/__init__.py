"""Evaluates a policy in Gymnasium envs. `motorpool rollout` is this, on the command line."""

from .evaluation import evaluate, evaluate_async
from .hooks import EpisodeInfo, RunHooks, Step, StepHooks
from .settings import Settings, Task

__all__ = [
    "EpisodeInfo",
    "RunHooks",
    "Settings",
    "Step",
    "StepHooks",
    "Task",
    "evaluate",
    "evaluate_async",
]
