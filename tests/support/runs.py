"""Reads run folders as a user's script would."""

import json

WALK = "tests.support.toys:Walk"


def count_episodes(out):
    path = out / "episodes.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def outcomes(out):
    """Each episode's line by index, without its id, which is new at each attempt."""
    lines = [
        json.loads(line) | {"episode_id": None}
        for line in (out / "episodes.jsonl").read_text().splitlines()
    ]
    assert len({line["index"] for line in lines}) == len(lines)
    return {line["index"]: line for line in lines}


def summary_of(out):
    return json.loads((out / "summary.json").read_text())
