"""From a model's output to an action."""

import math

import numpy as np

from ..core.errors import BrokenReplyError, InvalidInputError, PolicyError
from ..core.specs import Array, Coding, TensorSpec
from .bundle.manifest import Action, Declarations
from .chain import Chain
from .choices import best_in_branches
from .observations import noise
from .observations.history import Readings
from .observations.parts import Feature, Sources


class ActionAdapter:
    """Applies `[action]` to every frame of a chunk."""

    def __init__(
        self, action: Action, profile: Declarations, output: TensorSpec, sources: Sources
    ) -> None:
        """`output` is one frame of the model's output."""
        if output.dtype.kind != "f":
            raise PolicyError(f"action: the model gives {output}, so nothing can be done to it")
        self._choose, self._logits = action.choose, profile.output.kind == "logits"
        sources.seeded |= action.choose == "sample"

        size = math.prod(size or 1 for size in output.shape)
        self._before = Chain(size, "action", sources.statistics)
        self._before.slice(action.slice)
        self._before.unnormalize(action.unnormalize)
        self._before.scale(action.scale)
        self._before.offset(action.offset)
        self._before.reorder(action.reorder)
        self._before.place(action.place)
        self._base = None
        if action.relative_to is not None:
            where, read_as = "action.relative_to", TensorSpec((), np.dtype(np.float64))
            if stray := action.relative_to.given("history", "stride", "start", "image"):
                raise PolicyError(f"{where}: {stray[0]} doesn't apply here")
            self._base = sources.feature(action.relative_to, where, read_as, remembered=False)
            if self._base.size != self._before.size:
                raise PolicyError(
                    f"{where}: expected {self._before.size} values, got {self._base.size}; "
                    "`pad_to` leaves the last ones, such as a gripper, as they are"
                )
        self._after = Chain(self._before.size, "action", sources.statistics)
        self._after.rotate(action.rotation)
        self._after.threshold(action.gripper)
        self._after.clip(action.clip)
        self._round, self._branches = action.round, action.branches
        if action.branches is not None and sum(action.branches) != self._after.size:
            raise PolicyError(
                f"action.branches: expected sizes that add up to the {self._after.size} "
                f"{profile.output.kind}, got {action.branches}"
            )

        self.spec = self._spec(action, output, resized=self._after.size != size)
        self.continuous = not action.given("choose", "gripper", "rotation", "round")
        self.described = [
            *self._before.described,
            *([] if self._base is None else [f"add {self._base.text}"]),
            *self._after.described,
            *([] if action.choose is None else [f"{action.choose} over {profile.output.kind}"]),
            *([] if action.branches is None else [f"in branches of {action.branches}"]),
            *(["round"] if action.round else []),
        ]

    @property
    def base(self) -> Feature | None:
        """The value that `relative_to` adds to the action."""
        return self._base

    def __call__(self, chunks: Array, now: Readings) -> Array:
        """[rows, frames, *spec.shape] from the model's finite [rows, frames, ...]."""
        values = self._before(chunks.reshape(*chunks.shape[:2], -1))
        if self._base is not None:
            values = values + self._base.compute(now)[:, None]
        try:
            values = self._after(values)
        except InvalidInputError as error:
            raise BrokenReplyError(f"in the model's output, {error}") from None
        if self._choose == "sample":
            scores = values if self._logits else np.log(np.maximum(values, np.finfo("f4").tiny))
            gumbel = noise.draw(
                "gumbel", "action", np.asarray(now.seeds), now.steps, values[0].size
            )
            values = scores + gumbel.reshape(values.shape)
        if self._branches is not None:
            return best_in_branches(values, self._branches)
        if self._choose is not None:
            return values.argmax(axis=-1)
        if self._round:
            values = np.rint(values)
        shape = [size or 1 for size in self.spec.shape]
        return values.astype(self.spec.dtype).reshape(*chunks.shape[:2], *shape)

    def _spec(self, action: Action, output: TensorSpec, *, resized: bool) -> TensorSpec:
        if action.choose is not None:
            counts = np.array(action.branches or self._after.size)
            bounds = np.array(0), np.array(counts - 1)
            return TensorSpec(counts.shape, np.dtype(np.int64), bounds, coding="index")
        return TensorSpec(
            (self._after.size,) if resized else output.shape,
            np.result_type(output.dtype, np.float32),
            squashed=output.squashed and not action.given("scale", "unnormalize"),
            coding=_coding(action, output),
        )


def _coding(action: Action, output: TensorSpec) -> Coding | None:
    """The action's coding. The output's carries over only if `[action]` just picks values."""
    if action.round:
        return "whole"
    if set(action.given()) - {"output", "chunk", "slice", "reorder", "place"}:
        return None
    if output.coding == "distribution":  # The values picked from a distribution are its means.
        return "normalized"
    return output.coding if output.coding in ("normalized", "clamped", "whole") else None


def adapts(action: Action, profile: Declarations) -> bool:
    """Whether `[action]` changes the output at all. Refuses meanings that it doesn't implement."""
    _check_meaning(action, profile)
    return bool(set(action.given()) - {"output", "chunk"})


def _check_meaning(action: Action, profile: Declarations) -> None:
    emitted = profile.output.kind
    scores = emitted in ("logits", "probabilities")
    if scores != (action.choose is not None):
        raise PolicyError(
            '[action] choose = "argmax" or "sample" goes together with [profile] '
            'output.kind = "logits" or "probabilities", and one of them is missing'
        )
    if action.branches and not action.choose:
        raise PolicyError('action: branches needs choose = "argmax" or "sample"')
    stray = set(action.given()) - {"output", "chunk", "slice", "choose", "branches"}
    if action.choose and stray:
        raise PolicyError(f"action: {min(stray)} doesn't apply together with choose")
    if action.relative_to is not None and emitted not in (None, "delta"):
        raise PolicyError(f"action.relative_to needs deltas, but the output is declared {emitted}")

    made = "choice" if scores else "absolute" if action.relative_to is not None else emitted
    if None not in (made, profile.action.kind) and made != profile.action.kind:
        hint = "; relative_to names what deltas are added to" * (made == "delta")
        raise PolicyError(
            f"the profile declares {profile.action.kind} actions, "
            f"but [action] makes {made} ones{hint}"
        )
    units = profile.output.units, profile.action.units
    if None not in units and units[0] != units[1] and not action.given("scale", "unnormalize"):
        raise PolicyError(
            f"the profile declares outputs in {units[0]!r} and actions in {units[1]!r}, "
            "but [action] has no scale or unnormalize to convert them"
        )
