"""A run's folder. It is valid at every moment, however the run ends."""

import json
import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from ...core.errors import InvalidInputError
from .records import EpisodeResult
from .scores import Scores

FORMAT = 1
RUN, EPISODES, SUMMARY, REPORT = "run.json", "episodes.jsonl", "summary.json", "report.html"
MAX_EPISODES = 10**8


def video_name(index: int) -> str:
    return f"videos/{index:06d}.mp4"


@dataclass(frozen=True)
class Run:
    """A folder as it stands, finished or not."""

    folder: Path
    header: dict[str, Any]
    """run.json."""

    @property
    def tasks(self) -> list[str]:
        return [task["name"] for task in self.header["plan"]["tasks"]]

    def episodes(self) -> Iterator[EpisodeResult]:
        return (result for _, result in _read_lines(self.folder / EPISODES) if result is not None)

    def scores(self, num_episodes: int | None = None) -> Scores:
        scores = Scores(self.tasks, num_episodes or self.header["episodes"])
        for result in self.episodes():
            if result.number >= len(scores.scored):
                raise InvalidInputError(
                    f"{self.folder} already holds episode {result.number}, which is beyond the "
                    f"{len(scores.scored)} planned. A run can grow, but not shrink"
                )
            if scores.scored[result.number]:
                raise InvalidInputError(
                    f"{self.folder / EPISODES} has episode {result.number} twice"
                )
            scores.add(result)
        return scores


def read_run(folder: str | Path) -> Run:
    path = Path(folder) / RUN
    try:
        header = json.loads(path.read_text(encoding="utf-8-sig"))
        if header["format"] != FORMAT:
            raise InvalidInputError(
                f"{folder} is in format {header['format']}, from a later motorpool; "
                f"this reads {FORMAT}"
            )
        run = Run(Path(folder), header)
        if not (
            run.tasks and 0 < header["episodes"] <= MAX_EPISODES and header["plan"]["seed"] >= 0
        ):
            raise ValueError("its plan is impossible")
    except OSError as error:
        raise InvalidInputError(
            f"{folder} isn't a run's folder: {path}: {error.strerror}"
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidInputError(f"{path} is damaged: {error!r}") from None
    return run


class Folder:
    """Writes a run. Only one process may at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = filelock.FileLock(path / ".lock", timeout=0)
        self._episodes: IO[bytes] | None = None
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise InvalidInputError(f"another run is writing to {path}") from None
        except OSError as error:
            raise InvalidInputError(f"{path} can't be written to: {error.strerror}") from None

    def earlier(self) -> Run | None:
        if (self.path / RUN).exists():
            return read_run(self.path)
        for name in (EPISODES, SUMMARY, REPORT):
            if (self.path / name).exists():
                raise InvalidInputError(
                    f"{self.path} has a {name} but no {RUN}; use another folder"
                )
        return None

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        self.write(name, json.dumps({"format": FORMAT, **value}, indent=2).encode() + b"\n")

    def write(self, name: str, data: bytes) -> None:
        with self._replacing(name) as file:
            file.write(data)

    def begin(self) -> None:
        """Opens episodes.jsonl, without the half line that a kill may have left."""
        self.sort()
        self._episodes = (self.path / EPISODES).open("ab")

    def append(self, results: list[EpisodeResult]) -> None:
        assert self._episodes is not None
        self._episodes.write("".join([result.to_json() + "\n" for result in results]).encode())
        self._episodes.flush()

    def sort(self) -> None:
        """Puts episodes.jsonl in index order, holding only where each line is."""
        path = self.path / EPISODES
        if self._episodes is not None:
            self._episodes.close()
            self._episodes = None
        lines = (
            (result.number, start) for start, result in _read_lines(path) if result is not None
        )
        places = np.fromiter(lines, [("index", np.int64), ("start", np.int64)])
        places.sort()
        path.touch()
        with self._replacing(EPISODES) as ordered, path.open("rb") as file:
            for start in places["start"]:
                file.seek(start)
                ordered.write(file.readline().removeprefix(b"\xef\xbb\xbf").rstrip() + b"\n")

    def close(self) -> None:
        if self._episodes is not None:
            self._episodes.close()
        self._lock.release()

    @contextmanager
    def _replacing(self, name: str) -> Generator[IO[bytes]]:
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def _read_lines(path: Path) -> Iterator[tuple[int, EpisodeResult | None]]:
    """Where each line starts, and its episode. A last line that was cut short has none."""
    if not path.exists():
        return
    start = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield start, EpisodeResult.from_json(line) if line.strip() else None
            except ValueError as error:
                if line.endswith(b"\n") or not line.startswith(b'{"index"'[: len(line)]):
                    raise InvalidInputError(f"{path}, line {number} is damaged: {error}") from None
            start += len(line)
