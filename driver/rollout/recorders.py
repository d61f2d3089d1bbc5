"""Step hooks that turn episodes into files: trajectories and videos."""

import ctypes.util
import io
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from ...core.errors import UnsupportedError
from ...core.host.factories import explain
from ...core.nesting import flatten
from ..results.folder import video_name
from .hooks import EpisodeInfo, Step, StepHooks

_MAX_FPS = 30


class TrajectoryRecorder(StepHooks):
    """For T steps: T + 1 observations, and T actions, rewards and flags."""

    def __init__(self) -> None:
        self._columns: dict[int, dict[str, list[Any]]] = {}

    def on_reset(self, episode: EpisodeInfo, observation: Any) -> None:
        self._columns[episode.index] = defaultdict(list)
        self._append(episode, {"observation": observation})

    def on_step(self, episode: EpisodeInfo, step: Step) -> None:
        self._append(episode, {key: value for key, value in vars(step).items() if key != "info"})

    def on_end(self, episode: EpisodeInfo) -> Mapping[str, bytes]:
        file = io.BytesIO()
        arrays: dict[str, Any] = {
            k: np.stack(v) for k, v in self._columns.pop(episode.index).items()
        }
        np.savez_compressed(file, **arrays)
        return {f"trajectories/{episode.index:06d}.npz": file.getvalue()}

    def _append(self, episode: EpisodeInfo, values: Mapping[str, Any]) -> None:
        for key, value in flatten(values).items():
            self._columns[episode.index][key].append(np.array(value))


class VideoRecorder(StepHooks):
    def __init__(self) -> None:
        self._videos: dict[int, _Video] = {}

    def on_reset(self, episode: EpisodeInfo, observation: Any) -> None:
        self._videos[episode.index] = _Video(episode)

    def on_step(self, episode: EpisodeInfo, step: Step) -> None:
        self._videos[episode.index].step(last=step.terminated or step.truncated)

    def on_end(self, episode: EpisodeInfo) -> Mapping[str, bytes]:
        return {video_name(episode.index): self._videos.pop(episode.index).finish()}


class _Video:
    """H.264 in real time. Rendering is the slow part, so a fast env's steps are skipped."""

    def __init__(self, episode: EpisodeInfo) -> None:
        try:
            import av
        except ImportError:
            raise UnsupportedError("videos need PyAV: pip install av") from None

        self._episode, self._steps, self._file = episode, 0, io.BytesIO()
        rate = Fraction(episode.metadata.get("render_fps") or _MAX_FPS).limit_denominator(1000)
        self._every = -(-rate // _MAX_FPS)
        self._to_video_frame = av.VideoFrame.from_ndarray
        self._container = av.open(self._file, "w", format="mp4")
        self._stream: Any = self._container.add_stream("libx264", rate=rate / self._every)
        self._stream.options = {"crf": "26", "preset": "veryfast"}
        pixels = self._render()
        # Browsers play only 4:2:0, which needs even sizes.
        self._stream.height, self._stream.width = (size + size % 2 for size in pixels.shape[:2])
        self._stream.pix_fmt = "yuv420p"
        self._add(pixels)

    def step(self, *, last: bool) -> None:
        self._steps += 1
        if last or self._steps % self._every == 0:
            self._add(self._render())

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()

    def _add(self, pixels: Any) -> None:
        self._container.mux(self._stream.encode(self._to_video_frame(pixels, format="rgb24")))

    def _render(self) -> Any:
        try:
            pixels = np.asarray(self._episode.render())
            if pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or pixels.dtype != np.uint8:
                raise ValueError(
                    f"expected uint8[height, width, 3], got {pixels.dtype}{[*pixels.shape]}"
                )
        except Exception as error:
            hint = ". With no display, MuJoCo needs EGL or OSMesa, such as Debian's libosmesa6"
            raise UnsupportedError(
                f"the scores are saved, but the env can't render: {explain(error)}"
                + hint * ("mujoco" in sys.modules)
            ) from None
        return np.ascontiguousarray(pixels[..., :3])


def headless_backend() -> str | None:
    """What MuJoCo can render with on this machine when it has no display."""
    has_egl, has_osmesa = (ctypes.util.find_library(name) for name in ("EGL", "OSMesa"))
    if has_egl and (shutil.which("nvidia-smi") or not has_osmesa):
        return "egl"
    return "osmesa" if has_osmesa else None


def prepare_to_render() -> None:
    """Call before an env is imported. It leaves alone whatever the user has set."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        if backend := headless_backend():
            os.environ.setdefault("MUJOCO_GL", backend)
