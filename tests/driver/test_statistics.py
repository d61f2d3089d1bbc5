"""Intervals and comparisons, in simulations where the truth is known."""

import numpy as np
import pytest
from scipy import stats

from motorpool.core import InvalidInputError, MockModel
from motorpool.driver.results import compare
from motorpool.driver.results.intervals import (
    mean_interval,
    paired_rate_interval,
    rate_interval,
    t_quantile,
)
from motorpool.driver.results.wording import describe_comparison
from motorpool.driver.rollout import Settings, Task, evaluate

from ..support import toys


@pytest.mark.parametrize("episodes", [50, 200])
def test_intervals_cover_the_truth_95_times_in_100(episodes):
    rng, covered = (
        np.random.default_rng(0),
        {"rate": [], "return": [], "rate change": [], "return change": []},
    )
    for rate in np.repeat(np.linspace(0.1, 0.9, 9), 500):
        # B shares most of its luck with A, and succeeds 5 points more often.
        luck = rng.random(episodes)
        a, b = (
            luck < rate,
            np.where(rng.random(episodes) < 0.7, luck, rng.random(episodes)) < rate + 0.05,
        )
        returns_a, returns_b = (10 * won + rng.exponential(2, episodes) for won in (a, b))
        for name, (low, high), truth in (
            ("rate", rate_interval(a.sum(), episodes), rate),
            ("return", mean_interval(returns_a), 10 * rate + 2),
            ("rate change", paired_rate_interval((b & ~a).sum(), (a & ~b).sum(), episodes), 0.05),
            ("return change", mean_interval(returns_b - returns_a), 0.5),
        ):
            covered[name].append(low <= truth <= high)
    coverage = {name: round(float(np.mean(hits)), 3) for name, hits in covered.items()}
    print(episodes, coverage)
    assert all(0.93 <= share <= 0.97 for share in coverage.values()), coverage


def test_quantiles_and_wilson_intervals_match_scipy():
    for freedom in (1, 2, 3, 4, 9, 49, 10**6):
        assert t_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=2e-3)
    for successes in (0, 3, 10):
        expected = stats.binomtest(successes, 10).proportion_ci(method="wilson")
        assert rate_interval(successes, 10) == pytest.approx(tuple(expected))


def rolled_out(out, tasks=toys.Walk, **settings):
    evaluate(tasks, MockModel(), Settings(out=out, **settings))
    return out


def test_a_policy_compared_with_itself_shows_no_difference(tmp_path):
    a, b = (
        rolled_out(tmp_path / "a", episodes=20),
        rolled_out(tmp_path / "b", episodes=20, seed=5, lanes=3),
    )
    comparison = compare(a, b)
    assert (
        comparison.overall.returns.verdict == comparison.overall.success.verdict == "no difference"
    )
    assert (comparison.only_in_a, comparison.only_in_b) == ([0, 1, 2, 3, 4], [15, 16, 17, 18, 19])
    assert "15 episodes paired by seed." in describe_comparison(comparison)
    with pytest.raises(InvalidInputError, match="same task and seed"):
        compare(a, rolled_out(tmp_path / "c", seed=50))


def test_a_difference_is_found_task_by_task_and_luck_is_not_called_one(tmp_path):
    def tasks(**options):
        return [Task(toys.Walk, name="same"), Task(toys.Walk, options, name="changed")]

    a = rolled_out(tmp_path / "a", tasks(), episodes=30)
    broken = compare(
        a, rolled_out(tmp_path / "b", tasks(trouble="raise", troubled=list(range(40))), episodes=30)
    )
    assert [task.success.verdict for task in broken.by_task.values()] == ["no difference", "worse"]
    assert "differ in tasks" in broken.caveats[0]
    changed = broken.by_task["changed"]
    assert (changed.error_free.verdict, changed.returns.pairs) == ("worse", 10)
    jostled = compare(a, rolled_out(tmp_path / "c", tasks(limit=1.9), episodes=30))
    assert jostled.by_task["changed"].returns.verdict == "no clear difference"


def test_a_damaged_line_is_named_and_a_resaved_file_is_not_damaged(tmp_path):
    path = rolled_out(tmp_path, episodes=3) / "episodes.jsonl"
    lines = path.read_text().splitlines()
    path.write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    assert compare(tmp_path, tmp_path).overall.returns.pairs == 3
    path.write_text("\n".join([lines[0], lines[1][:30], lines[2]]))
    with pytest.raises(InvalidInputError, match="line 2 is damaged"):
        compare(tmp_path, tmp_path)
