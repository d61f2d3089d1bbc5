"""module:factory, bare and in bundles."""

import numpy as np
import pytest

from motorpool.core import BackendFailedError, PolicyError
from motorpool.engine import load_policy

from ..support.local import play, python_bundle


def test_state_and_adapters_work_as_for_a_graph(tmp_path):
    body = "{'value': x['obs'][:, 0], 'action': x['obs'] + x['sum'], 'new': x['obs'] + x['sum']}"
    declared = 'inputs.sum = {shape = [2], state = "new"}\naction.scale = 10'
    policy = load_policy(python_bundle(tmp_path, "summing", body, declared))
    assert np.array(play(policy, [[1, 2]] * 2)).tolist() == [[10, 20], [20, 40]]


def test_two_bundles_never_share_a_module_name(tmp_path):
    load_policy(python_bundle(tmp_path / "a", "twin", "x['obs']"))
    with pytest.raises(PolicyError, match="can't import both"):
        load_policy(python_bundle(tmp_path / "b", "twin", "100 * x['obs']"))


def test_a_model_that_exits_fails_only_its_request(tmp_path):
    policy = load_policy(
        python_bundle(tmp_path, "leaving", "sys.exit(1) if x['obs'].any() else x['obs']")
    )
    with pytest.raises(BackendFailedError, match=r"sys\.exit"):
        play(policy, [[1, 1]])
    assert play(policy, [[0, 0]])[0].tolist() == [0, 0]


def test_a_factory_that_fails_says_where(tmp_path):
    with pytest.raises(PolicyError, match="No module named 'nowhere'"):
        load_policy("nowhere:load")
    with pytest.raises(PolicyError, match=r"ZeroDivisionError.*raising\.py, line 2"):
        load_policy(python_bundle(tmp_path, "raising", "x, 1 / 0"))
