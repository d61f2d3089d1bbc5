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


class Scorebook:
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
        plan |= {"compress": compress, "prompt": settings.prompt}
        plan["rename"] = sorted(settings.rename) or None
        self._policy, self._settings = policy, settings
        self.header: dict[str, Any] = {
            "episodes": planned,
            "plan": plan,
            "seeded": True,
            "reproducible": True,
        }
        self.header |= {"env_code": {}, "videos": {}, "effort": {}}
        self.scores = Scores(names, planned)
        self.begun = False
        self.folder = None if settings.out is None else Folder(Path(settings.out))
        try:
            earlier = self.folder and self.folder.earlier()
            # An earlier run that scored nothing is replaced: its command has likely been fixed.
            if earlier is not None and next(earlier.episodes(), None) is not None:
                self._refuse_differences(earlier.header["plan"], plan)
                if not settings.resume and any("<" in task["env"] for task in described):
                    raise InvalidInputError(
                        "a lambda or a nested function may make another env than it did for "
                        f"{settings.out}. If it doesn't, set resume"
                    )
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
        code = self.header["env_code"]
        if code.get(opened.task, opened.env_code) != opened.env_code and not self._settings.resume:
            raise InvalidInputError(
                f"the file that defines {opened.task} has changed since the run began. "
                "If the env still behaves the same, pass --resume"
            )
        before = dict(self.header)
        self.header["env_code"] = code | {opened.task: opened.env_code}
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
            "capped": scores.capped,
            "missed_deadlines": scores.missed_deadlines,
            "steps_per_s": effort.steps / effort.elapsed_s if effort.elapsed_s else 0.0,
            "mean_batch_rows": effort.batch_rows / (effort.requests or 1),
            "seeded": header["seeded"],
            "reproducible": header["seeded"]
            and header["reproducible"]
            and not scores.capped["time"]
            and all(video["matches"] for video in header["videos"].values()),
            "tasks": scores.by_task(),
            "time": {key: value for key, value in asdict(effort).items() if key.endswith("_s")},
            "provenance": {
                "policy": policy["name"],
                "policy_version": policy["version"],
                "envs": plan["tasks"],
                "seeds": [plan["seed"], plan["seed"] + header["episodes"] - 1],
                **{key: policy[key] for key in ("horizon", "device", "threads")},
                **{key: plan[key] for key in plan if key not in ("tasks", "seed")},
                "ensemble": policy.get("ensemble", plan["ensemble"]),
                **layout,
                "versions": header["versions"],
            },
            "videos": sorted(header["videos"].values(), key=lambda video: video["index"]),
        }
        notes = _notes(summary, policy_seeded=header["reproducible"])
        return summary | {"notes": [*notes, *self._missing_files(), *policy["notes"]]}

    def _missing_files(self) -> list[str]:
        notes: list[str] = []
        if (self._settings.video or "").startswith("failures") and not len(self.scores.failures()):
            notes.append("No episode is known to have failed, so there is no video of one.")
        if self._settings.trajectories and self.folder is not None:
            saved = sum(1 for _ in self.folder.path.glob("trajectories/*.npz"))
            if lacking := max(int(self.scores.scored.sum()) - saved, 0):
                notes.append(
                    f"{lacking:,} episodes were scored earlier, without their trajectories."
                )
        return notes


def _notes(summary: Mapping[str, Any], *, policy_seeded: bool) -> list[str]:
    """What a reader must know before trusting the figures."""
    scored, judged = summary["episodes"], summary["success_episodes"]
    timed_out, late = summary["capped"]["time"], summary["missed_deadlines"]
    notes = [
        (
            not summary["complete"],
            f"Unfinished: {scored:,} of {summary['planned']:,} episodes are scored, and short "
            "ones tend to finish first. The same command resumes a run that has a folder.",
        ),
        (
            not summary["seeded"],
            "The env takes no seed for each episode, or uses a global random generator, so results "
            "may depend on the lanes and workers.",
        ),
        (not policy_seeded, "No seed fixes the policy's noise, so results aren't reproducible."),
        (
            not all(video["matches"] for video in summary["videos"]),
            "A replay for a video differed from its episode, so seeds don't fix the results.",
        ),
        (
            0 < judged < scored,
            f"The success rate is over the {judged:,} episodes that reported one.",
        ),
        (timed_out, f"The time cap cut {timed_out:,} episodes, which depends on the load."),
        (late, f"{late:,} actions came after their deadline."),
    ]
    return [
        *(note for applies, note in notes if applies),
        *(f"Not scored, {n:,} episodes: {cause}" for cause, n in summary["error_causes"].items()),
        *(
            f"Failed and cut short, {n:,} episodes: {why}"
            for why, n in summary["failure_causes"].items()
        ),
    ]
