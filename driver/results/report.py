"""One self-contained HTML page for a run. It has no scripts, and every value in it is escaped."""

import base64
import heapq
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ...core.specs import Array
from . import wording
from .folder import Run, video_name
from .scores import Scores

MAX_TABLE_ROWS = 1000
MAX_EMBEDDED_BYTES = 2**27
_BINS = 24


def render_report(run: Run, scores: Scores, summary: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    # If there are too many episodes for the table, the failures come first.
    shown = heapq.nsmallest(
        MAX_TABLE_ROWS, run.episodes(), lambda e: (e.success is not False, e.number)
    )
    spent = {
        key.removesuffix("_s"): summary["time"][key]
        for key in ("env_s", "queue_s", "wire_s", "model_s")
    }
    return template.render(
        summary=summary,
        words=wording,
        episodes=sorted(shown),
        histograms={
            "Return": _histogram(scores.returns[scores.scored]),
            "Episode length, in steps": _histogram(scores.steps[scores.scored]),
        },
        spent=spent,
        videos=_videos(run, scores, summary),
    )


def _histogram(values: Array) -> dict[str, Any] | None:
    if not len(values):
        return None
    low, high = float(values.min()), float(values.max())
    pad = max(abs(low), 1.0) * 0.05 if np.isclose(low, high) else 0.0
    counts, edges = np.histogram(values, _BINS + bool(pad), (low - pad, high + pad))
    return {"counts": counts.tolist(), "edges": edges.tolist()}


def _videos(run: Run, scores: Scores, summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    videos: list[dict[str, Any]] = []
    room = MAX_EMBEDDED_BYTES
    for video in summary["videos"]:
        index, path = video["index"], run.folder / video_name(video["index"])
        if not path.is_file():
            continue
        room -= path.stat().st_size
        source = video_name(index)
        if room >= 0:
            source = "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()
        outcome = (
            ("failure", "success")[int(scores.succeeded[index])] if scores.judged[index] else None
        )
        videos.append(
            {**video, "source": source, "return": scores.returns[index], "outcome": outcome}
        )
    return videos
