"""All the adapters of one policy, built from its declarations and its model's signature."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.episodes import Banks, RowsRefusedError
from ..core.errors import PolicyError, UnsupportedError, listed, nearest
from ..core.ids import seeds_from_ids
from ..core.rows import History, PredictRequest, take
from ..core.specs import BYTES, Array, ModelSpec, Playback, Specs, Tensors
from .actions import ActionAdapter, adapts
from .bundle.manifest import Input, Manifest
from .bundle.statistics import Statistics
from .images import imaging
from .observations.history import PastChunks, Readings
from .observations.infinity import Bounded, InfinityCheck, infinity_faults
from .observations.inputs import Gathered, InputAdapter
from .observations.parts import Sources
from .spaces.matching import agree_horizon

if TYPE_CHECKING:
    from .images.files import PixelTable


@dataclass(frozen=True)
class Signature:
    """What a forward pass takes and gives for one row, its own state aside."""

    inputs: Specs
    outputs: Specs
    """One frame of each action."""
    chunk: int = 1
    state_bytes: int = 0
    """What a recurrent model keeps for each episode."""
    conventions: Mapping[str, Input] = field(default_factory=dict[str, Input])
    """How to fill the inputs that policy.toml doesn't mention, if not from keys of their names."""
    bounded: Mapping[str, Bounded] = field(default_factory=dict[str, Bounded])
    """For the inputs in which the model may bound some values. No other may be infinite."""


class Pipeline:
    def __init__(self, manifest: Manifest, signature: Signature, statistics: Statistics) -> None:
        """Raises PolicyError, naming the key, for declarations that don't fit the model."""
        sole = next(iter(signature.outputs.values())) if len(signature.outputs) == 1 else None
        output_size = _size(signature.outputs)
        sources = Sources(statistics, action_size=output_size)
        declared = _declarations(manifest, signature)
        self._inputs = {
            name: InputAdapter(name, declared.get(name, Input()), target, sources)
            for name, target in signature.inputs.items()
        }
        self._fillers: dict[str, Callable[[Gathered], Array]] = dict(self._inputs)
        self._action = None
        if adapts(manifest.action, manifest.profile):
            if sole is None:
                raise PolicyError(f"action: set `output` to one of {listed(signature.outputs)}")
            self._action = ActionAdapter(manifest.action, manifest.profile, sole, sources)
        if (manifest.horizon or 1) > signature.chunk:
            raise PolicyError(
                f"horizon: {manifest.horizon} is more than the model's chunk of {signature.chunk}. "
                + (
                    "That is [tokens] frames"
                    if manifest.tokens
                    else "If the output's first axis is a chunk, set [action] chunk = true"
                )
            )

        self._infinity_checks = [*self._checks(signature)]
        self._narrowed = {
            name: bounded.dtype
            for name, bounded in signature.bounded.items()
            if bounded.dtype != signature.inputs[name].dtype and not self._inputs[name].lone_camera
        }
        # Otherwise the observations are already in the model's types, and go to it as they are.
        self._may_overflow = bool(
            self._narrowed
            or manifest.inputs.keys() & declared.keys()
            or manifest.action.relative_to
        )
        self._defaults = sources.defaults
        self._observations = sources.observations
        self._images = [key for key, spec in sources.observations.items() if spec.image]
        self._cameras = sources.cameras
        self.has_cameras = bool(sources.cameras)
        self._makes_small_images = all(c.size <= imaging.SMALL_BYTES for c in sources.cameras)
        actions = signature.outputs
        if self._action is not None:
            actions = dict.fromkeys(actions, self._action.spec)
        self.action_size = _size(actions)
        """The size of the final action, if there is only one."""
        self._past_chunks = self._past_actions = None
        if sources.reads_previous_action:
            self._past_chunks = PastChunks(frames=signature.chunk, size=output_size or 0)
        if manifest.guard is not None and manifest.guard.given("max_change"):
            self._past_actions = PastChunks(frames=signature.chunk, size=self.action_size or 0)
        pasts = [*filter(None, (self._past_chunks, self._past_actions))]
        history_bytes = sum(adapter.history_bytes for adapter in self._inputs.values())
        chunk_bytes = sum(past.episode_bytes for past in pasts)
        state_bytes = signature.state_bytes + history_bytes + chunk_bytes
        self.wants_history = history_bytes > 0
        self.row_bytes = sum(adapter.row_bytes for adapter in self._inputs.values())
        """The size of one row of the model's inputs."""
        reach = max((adapter.reach for adapter in self._inputs.values()), default=0)
        self._plain = not (sources.seeded or pasts or self._defaults or self._images)
        self.spec = ModelSpec(
            observations=sources.observations,
            actions=actions,
            chunk=signature.chunk,
            horizon=manifest.horizon or 1,
            ensemble=manifest.ensemble,
            history_rows=reach if reach and not signature.state_bytes else None,
            stateful=state_bytes > 0,
            state_bytes=state_bytes,
            recurrent=signature.state_bytes > 0,
            reads_previous_action=bool(pasts),
            reads_step=sources.reads_step,
            limits_change=self._past_actions is not None,
            continuous=all(spec.dtype.kind == "f" for spec in actions.values())
            and (self._action is None or self._action.continuous),
            seeded=sources.seeded,
        )
        try:
            agree_horizon(self.spec, Playback(ensemble=manifest.ensemble))
        except UnsupportedError as error:
            raise PolicyError(f"ensemble: {error}") from None

    def describe(self) -> dict[str, Any]:
        return {
            "inputs": {name: adapter.described for name, adapter in self._inputs.items()},
            "action": [] if self._action is None else self._action.described,
        }

    def complete(self, request: PredictRequest) -> PredictRequest:
        """Fills in what a checked request may leave out, so that any two can be merged."""
        if self._plain and request.seeds is request.played is request.history is None:
            return request
        seeds = played = history = None
        if self.spec.seeded:
            seeds = seeds_from_ids(request.episodes) if request.seeds is None else request.seeds
        if self.spec.reads_previous_action:
            played = np.zeros_like(request.steps) if request.played is None else request.played
        if self.wants_history and request.history is not None:
            past = self._completed(request.history.observations, request.history.steps, past=True)
            history = replace(request.history, observations=past)
        observations = self._completed(request.observations, request.steps, past=False)
        return PredictRequest(request.episodes, request.steps, observations, seeds, played, history)

    def gather(self, request: PredictRequest, banks: Banks | None) -> Gathered:
        """Raises RowsRefusedError for rows that name a frame which was never predicted."""
        now = Readings(request.steps, request.observations, request.seeds, None)
        last_action = None
        if banks is not None and request.played is not None:
            ran = banks, np.arange(len(request)), request.steps, request.played
            if self._past_chunks is not None:
                now.previous_action = self._past_chunks.previous_actions(*ran)
            if self._past_actions is not None:
                last_action = self._past_actions.previous_actions(*ran)
                last_action[request.steps == 0] = np.nan
        if request.history is None:
            return Gathered(now, None, None, banks, last_action)
        past = self._past(request.history, request.seeds, banks)
        return Gathered(now, past, request.history.counts, banks, last_action)

    def leave_as_pixels(self, name: str) -> "PixelTable | None":
        """If this input is one camera's present image, it is from now on given as 8-bit pixels, for
        the caller to finish with this table.
        """
        camera = self._inputs[name].lone_camera
        if camera is None or camera.table is None:
            return None
        camera.leave_as_pixels()
        self._fillers[name] = lambda batch: batch.now.images[camera]
        return camera.table

    def has_small_images(self, request: PredictRequest) -> bool:
        """Whether every image is known to be small, both as it comes and as it is made."""
        return (
            self._makes_small_images
            and imaging.is_small(request.observations)
            and (request.history is None or imaging.is_small(request.history.observations))
        )

    def prepare_images(self, batch: Gathered) -> None:
        """Runs every camera, on all cores. It touches no episode's state, so it needs no lock.

        Raises RowsRefusedError for the rows that have a bad image.
        """
        imaging.prepare(self._cameras, batch)

    def inputs(self, batch: Gathered, *, finite: bool) -> Tensors:
        """The model's inputs. Histories advance, in the banks that the batch writes.

        `finite` is whether all the observations are. Raises RowsRefusedError for the rows in which
        an infinity would reach the model where it isn't bounded.
        """
        if self.has_cameras and not batch.now.images:
            self.prepare_images(batch)
        if finite:
            try:
                return (
                    self._fill_without_overflow(batch) if self._may_overflow else self._fill(batch)
                )
            except FloatingPointError:
                pass  # What overflowed may yet be clipped, and the other rows are sound.
        with np.errstate(all="ignore"):
            if faults := infinity_faults(self._infinity_checks, batch):
                raise RowsRefusedError(faults)
            return self._fill(batch)

    def actions(self, outputs: Tensors, batch: Gathered) -> Tensors:
        """The actions for the model's finite outputs, both [rows, frames, ...]."""
        if self._past_chunks is not None and batch.banks is not None:
            self._past_chunks.remember(batch.banks, batch.now.steps, *outputs.values())
        actions = outputs
        if self._action is not None:
            actions = {key: self._action(chunks, batch.now) for key, chunks in outputs.items()}
        if self._past_actions is not None and batch.banks is not None:
            self._past_actions.remember(batch.banks, batch.now.steps, *actions.values())
        return actions

    def preview(self, chunks: Array, batch: Gathered, row: int) -> Array:
        """The actions that each of these outputs would make, for one row. It changes nothing.

        Where their change is limited, the action that ran last comes before them as a frame.
        """
        now, rows = batch.now, slice(row, row + 1)
        if self._action is not None:
            seeds, previous = (
                v if v is None else v[rows] for v in (now.seeds, now.previous_action)
            )
            own = Readings(now.steps[rows], take(now.observations, rows), seeds, previous)
            chunks = self._action(chunks, own)
        if batch.last_action is None:
            return chunks
        return np.insert(chunks, 0, batch.last_action[row], axis=1)

    def _checks(self, signature: Signature) -> Iterator[InfinityCheck]:
        for name, adapter in self._inputs.items():
            bounded = signature.bounded.get(name) or Bounded.nowhere(signature.inputs[name].dtype)
            yield InfinityCheck(f"the input {name!r}", adapter.features, bounded)
        if self._action is not None and (base := self._action.base) is not None:
            yield InfinityCheck(
                "relative_to", [(base, 1)], Bounded.nowhere(self._action.spec.dtype)
            )

    def _fill(self, batch: Gathered) -> Tensors:
        return {name: fill(batch) for name, fill in self._fillers.items()}

    def _fill_without_overflow(self, batch: Gathered) -> Tensors:
        """Raises FloatingPointError on overflow. The CPU flags that, so no value is scanned."""
        with np.errstate(all="raise", under="ignore"):
            inputs = self._fill(batch)
            for name, dtype in self._narrowed.items():
                inputs[name].astype(dtype)  # As the model will, but here it raises.
        return inputs

    def _past(self, history: History, seeds: Array | None, banks: Banks | None) -> Readings:
        owners = history.owners()
        past = Readings(history.steps, history.observations, None, None)
        if seeds is not None:
            past.seeds = seeds[owners]
        if self._past_chunks is not None and banks is not None:
            past.previous_action = self._past_chunks.previous_actions(
                banks, owners, history.steps, history.played
            )
        return past

    def _completed(self, observations: Tensors, steps: Array, *, past: bool) -> Tensors:
        completed = dict(observations)
        for key, default in self._defaults.items():
            spec = self._observations[key]
            if key not in completed and (spec.history or not past):
                shape = [size or 1 for size in spec.shape]
                value = default(steps.reshape(-1, *[1] * len(shape)))
                completed[key] = np.broadcast_to(value, (len(steps), *shape)).astype(spec.dtype)
        for key in self._images:
            # One object a row, so that cameras of any size, and files, merge without a copy.
            if key in completed and completed[key].dtype != BYTES:
                completed[key] = np.fromiter(completed[key], BYTES, len(steps))
        return completed


def _size(specs: Specs) -> int | None:
    """How many values the only one of these has."""
    shapes = [spec.shape for spec in specs.values()]
    return math.prod(size or 1 for size in shapes[0]) if len(shapes) == 1 else None


def _declarations(manifest: Manifest, signature: Signature) -> dict[str, Input]:
    declared = dict(signature.conventions)
    for name, table in manifest.inputs.items():
        if table.state is not None:
            if stray := set(table.given()) - {"state", "shape", "dtype"}:
                raise PolicyError(f"inputs.{name}: {min(stray)} doesn't apply to state")
        elif name not in signature.inputs:
            raise PolicyError(
                f"inputs.{name}: the model has no such input: {nearest(name, signature.inputs)}"
            )
        elif set(table.given()) - {"shape", "dtype"}:
            declared[name] = table
    return declared
