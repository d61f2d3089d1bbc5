"""Recorded pairs of raw observation and final action, which prove a bundle at each load."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..adapters.bundle.manifest import Declarations
from ..core.errors import MotorpoolError, PolicyError, listed
from ..core.ids import new_episode_ids
from ..core.model import unwrap
from ..core.nesting import to_array
from ..core.rows import PredictRequest, concatenate, take
from ..core.specs import BYTES, Array, Tensors, describe
from .policy import Policy

MAX_PAIRS_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Pairs:
    """Consecutive steps of one or more episodes, played at a horizon of 1."""

    steps: Array
    """int64: 0 begins an episode."""
    seeds: Array
    observations: Tensors
    actions: Tensors
    """[n, ...] for the action played, or [n, frames, ...] for the whole chunk."""

    @classmethod
    def load(cls, path: Path) -> "Pairs":
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_PAIRS_BYTES:
                    raise ValueError(f"it unpacks to over {MAX_PAIRS_BYTES:,} bytes")
            with np.load(path) as file:
                arrays: dict[str, Array] = dict(file)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise PolicyError(f"{path} can't be read as an .npz file of numbers: {error}") from None

        observations, actions = (_under(prefix, arrays) for prefix in ("observation", "action"))
        lengths = {values.shape[:1] for values in arrays.values()}
        extra = len(arrays.keys() - {"step", "seed"}) - len(observations) - len(actions)
        if not observations or not actions or extra or len(lengths) > 1 or lengths & {(), (0,)}:
            shown = (f"{key} {describe(v.dtype, v.shape)}" for key, v in arrays.items())
            raise PolicyError(
                f"{path}: expected equally long arrays named observation (or observation/KEY), "
                f"action, and optionally step and seed; got {listed(shown)}"
            )
        ((count,),) = lengths
        arrays = {"step": np.arange(count), "seed": np.zeros(count)} | arrays
        steps, seeds = arrays["step"], arrays["seed"]
        if {steps.dtype.kind, seeds.dtype.kind} - {*"iuf"}:
            raise PolicyError(f"{path}: `step` and `seed` must be numbers")
        if (
            steps.ndim > 1
            or seeds.ndim > 1
            or (steps * (np.diff(steps, prepend=np.nan) != 1)).any()
        ):
            raise PolicyError(f"{path}: `step` must count up from 0 in each episode")
        texts = {k: to_array(k, v) for k, v in observations.items() if v.dtype.kind in "SU"}
        observations |= texts
        return cls(steps.astype(np.int64), seeds.astype(np.uint64), observations, actions)

    def save(self, path: Path) -> None:
        arrays = {"step": self.steps, "seed": self.seeds}
        for prefix, tensors in (("observation", self.observations), ("action", self.actions)):
            for key, values in tensors.items():  # Objects would need pickling.
                arrays[f"{prefix}/{key}".rstrip("/")] = (
                    np.array(values.tolist()) if values.dtype == BYTES else values
                )
        np.savez_compressed(path, **arrays)  # pyright: ignore[reportArgumentType]

    def first_steps(self) -> "Pairs":
        rows = self.steps == 0
        tensors = take(self.observations, rows), take(self.actions, rows)
        return Pairs(self.steps[rows], self.seeds[rows], *tensors)

    def replay(self, policy: Policy, *, together: bool = False) -> Tensors:
        """The chunks that the policy answers these observations with, as [n, frames, ...].

        With `together`, which is for first steps, they run as one batch.
        """
        episodes = new_episode_ids(int((self.steps == 0).sum()))[(self.steps == 0).cumsum() - 1]
        request = PredictRequest(episodes, self.steps, self.observations, self.seeds)
        chunks: list[Tensors] = []
        try:
            for rows in np.split(np.arange(len(request)), 1 if together else len(request)):
                prediction = unwrap(*policy.answer([request.take(rows)]))
                if prediction.faults:
                    raise prediction.faults[0].error
                chunks.append(prediction.actions)
        except MotorpoolError as error:
            raise PolicyError(f"recorded pair {len(chunks)} can't be replayed: {error}") from None
        finally:
            policy.forget(episodes)
        return concatenate(chunks)

    def verify(self, policy: Policy, tolerance: Declarations, *, together: bool = False) -> float:
        """The largest difference from the recorded actions. Raises PolicyError if too large."""
        chunks, largest = self.replay(policy, together=together), 0.0
        if chunks.keys() != self.actions.keys():
            raise PolicyError(
                f"the pairs have actions {listed(self.actions)}, not {listed(chunks)}"
            )
        for key, recorded in self.actions.items():
            got = chunks[key] if chunks[key].ndim == recorded.ndim else chunks[key][:, 0]
            if got.shape != recorded.shape or recorded.dtype.kind not in "biuf":
                raise PolicyError(
                    f"the recorded actions are {describe(recorded.dtype, recorded.shape[1:])}, "
                    f"but the policy gives {describe(got.dtype, got.shape[1:])}"
                )
            # They were recorded on the CPU, from which a GPU may be its own tolerance away.
            on_gpu = policy.spec.findings.get("device", "cpu") != "cpu"
            atol = tolerance.atol
            if on_gpu and recorded.dtype.kind == "f":
                atol += policy.tolerance * float(np.abs(recorded).max())
            wrong = ~np.isclose(got, recorded, rtol=tolerance.rtol, atol=atol)
            if wrong.any():
                where = tuple(np.argwhere(wrong)[0].tolist())
                raise PolicyError(
                    f"the policy doesn't reproduce recorded pair {where[0]} (step "
                    f"{self.steps[where[0]]}): at {list(where[1:])} it gives {got[where]:.7g}, not "
                    f"{recorded[where]:.7g} (atol {atol:g}, rtol {tolerance.rtol:g})"
                )
            largest = max(largest, float(np.abs(got.astype(np.float64) - recorded).max()))
        return largest


def _under(prefix: str, arrays: Tensors) -> dict[str, Array]:
    split = {name: name.partition("/") for name in arrays}
    return {key: arrays[name] for name, (head, _, key) in split.items() if head == prefix}
