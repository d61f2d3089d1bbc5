"""A run's results so far, and its folder if it has one."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...core.errors import InvalidInputError
from ..results.folder import MAX_EPISODES, REPORT, RUN, SUMMARY, Folder, Run
from ..results.records import EpisodeResult
from ..results.scores import Scores
from .messages import Effort, Opened
from .settings import Settings, Task

_DECIDING_SETTINGS = ("seed", "prefetch", "ensemble", "max_steps", "max_episode_s", "rate_hz")


class Ledger:
    def __init__(
        self, tasks: Sequence[Task], policy: str, settings: Settings, compress: str | None
    ) -> None:
        """Reads what the folder holds. Raises InvalidInputError if that is from another plan."""
        described = [task.describe() for task in tasks]
        names, planned = [task["name"] for task in described], settings.episodes * len(tasks)
        if len(set(names)) < len(names) or not names:
            raise InvalidInputError(f"each task needs a name of its own, but they are {names}")
        if planned > MAX_EPISODES:
            raise InvalidInputError(f"a run may have {MAX_EPISODES:,} episodes, not {planned:,}")
        plan = {"tasks": described, **{key: getattr(settings, key) for key in _DECIDING_SETTINGS}}
        plan["compress"] = compress
        self._policy, self._settings = policy, settings
        self.header: dict[str, Any] = {
            "episodes": planned,
            "plan": plan,
            "seeded": True,
            "reproducible": True,
        }
        self.header |= {"videos": {}, "effort": {}}
        self.scores = Scores(names, planned)
        self.begun = False
        self.folder = None if settings.out is None else Folder(Path(settings.out))
        try:
            if self.folder is not None and (earlier := self.folder.earlier()) is not None:
                self._refuse_differences(earlier.header["plan"], plan)
                self.scores = earlier.scores(planned)
                self.header = earlier.header | {"episodes": planned}
        except BaseException:
            self.close()
            raise
        self.effort = Effort(**self.header["effort"])

    def check(self, opened: Opened) -> None:
        """Refuses a worker whose policy isn't the run's. The first that passes begins the run."""
        policy = {"name": self._policy, **opened.policy}
        if (known := self.header.get("policy")) is not None:
            keys = ("version", "horizon") if known["version"] else ("version", "horizon", "source")
            self._refuse_differences(
                *({f"policy {k}": side[k] for k in keys} for side in (known, policy))
            )
            if not (self.begun or known["version"] or self._settings.resume):
                raise InvalidInputError(
                    f"{self._policy} has no content hash, so it may have changed since "
                    f"{self._settings.out} was begun. If it hasn't, pass --resume"
                )
        before = dict(self.header)
        self.header["policy"], self.header["versions"] = policy, opened.versions
        self.header["seeded"] &= opened.seeded
        self.header["reproducible"] &= opened.reproducible
        if self.folder is not None and (not self.begun or self.header != before):
            self.folder.write_json(RUN, self.header)
        if self.folder is not None and not self.begun:
            for stale in (SUMMARY, REPORT):
                (self.folder.path / stale).unlink(missing_ok=True)
            self.folder.begin()
        self.begun = True

    def add(self, results: list[EpisodeResult], files: Mapping[int, Mapping[str, bytes]]) -> None:
        if self.folder is not None and results:
            for result in results:
                for name, data in files.get(result.number, {}).items():
                    self.folder.write(name, data)
            self.folder.append(results)
        for result in results:
            self.scores.add(result)

    def finish(
        self, errors: Counter[str], setbacks: Counter[str], layout: Mapping[str, int]
    ) -> dict[str, Any]:
        """The summary, which is also written with the report. `errors` left episodes unscored."""
        self.header["effort"] = asdict(self.effort)
        summary = json.loads(json.dumps(self._summary(errors, setbacks, layout)))
        if self.folder is not None:
            from ..results.report import render_report

            self.folder.write_json(RUN, self.header)
            self.folder.sort()
            self.folder.write_json(SUMMARY, summary)
            report = render_report(Run(self.folder.path, self.header), self.scores, summary)
            self.folder.write(REPORT, report.encode(errors="replace"))
        return summary

    def close(self) -> None:
        if self.folder is not None:
            self.folder.close()

    def _refuse_differences(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        if changed := [key for key in now if before.get(key) != now[key]]:
            lines = (f"\n- {key}: was {before.get(key)}, is now {now[key]}" for key in changed)
            if self.begun:
                raise InvalidInputError(
                    f"the policy changed, and a run never mixes two:{''.join(lines)}"
                )
            raise InvalidInputError(
                f"{self._settings.out} holds a different run; use another folder:{''.join(lines)}"
            )

    def _summary(
        self, errors: Counter[str], setbacks: Counter[str], layout: Mapping[str, int]
    ) -> dict[str, Any]:
        header, scores, effort = self.header, self.scores, self.effort
        plan, policy = header["plan"], header["policy"]
        summary = scores.summarize() | {
            "planned": header["episodes"],
            "complete": bool(scores.scored.all()),
            "errors": errors.total(),
            "error_causes": errors,
            "failed_by_error": len(scores.errored),
            "failure_causes": scores.causes,
            "setbacks": setbacks,
            "missed_deadlines": scores.missed_deadlines,
            "steps_per_s": effort.steps / effort.elapsed_s if effort.elapsed_s else 0.0,
            "mean_batch_rows": effort.batch_rows / (effort.requests or 1),
            "seeded": header["seeded"],
            "reproducible": header["seeded"] and header["reproducible"],
            "tasks": scores.by_task(),
            "time": {key: value for key, value in asdict(effort).items() if key.endswith("_s")},
            "provenance": {
                "policy": policy["name"],
                "policy_version": policy["version"],
                "envs": plan["tasks"],
                "seeds": [plan["seed"], plan["seed"] + header["episodes"] - 1],
                **{key: policy[key] for key in ("horizon", "device", "threads")},
                **{key: plan[key] for key in plan if key not in ("tasks", "seed")},
                **layout,
                "versions": header["versions"],
            },
            "videos": sorted(header["videos"].values(), key=lambda video: video["index"]),
        }
        notes = _notes(summary, policy_seeded=header["reproducible"])
        return summary | {"notes": [*notes, *policy["notes"]]}


def _notes(summary: Mapping[str, Any], *, policy_seeded: bool) -> list[str]:
    """What a reader must know before trusting the figures."""
    scored, judged = summary["episodes"], summary["success_episodes"]
    notes = {
        f"Unfinished: {scored:,} of {summary['planned']:,} episodes are scored, and short ones "
        "tend to finish first. The same command resumes a run that has a folder.": not summary[
            "complete"
        ],
        "This vector env takes no seed for each episode, so results depend on the lanes and "
        "workers.": not summary["seeded"],
        "No seed fixes the policy's noise, so results aren't reproducible.": not policy_seeded,
        f"The env reported success or failure in only {judged:,} of {scored:,} episodes, and the "
        "rate is over those.": 0 < judged < scored,
        f"{summary['missed_deadlines']:,} actions came after their deadline.": summary[
            "missed_deadlines"
        ],
    }
    return [
        *(note for note, applies in notes.items() if applies),
        *(f"Not scored, {n:,} episodes: {cause}" for cause, n in summary["error_causes"].items()),
        *(f"Failed, {n:,} episodes: {cause}" for cause, n in summary["failure_causes"].items()),
    ]
