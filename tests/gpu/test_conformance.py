"""Every kind of model keeps its contract on the device."""

import pytest

from motorpool.core.conformance import CHECKS
from motorpool.engine.text import conformance

from ..support import kinds
from .conftest import ALL_LOSSLESS, loaded

POLICIES = [
    *((name, "") for name in (*kinds.GRAPHS, *kinds.STORED, "smolvla")),
    *((name, ALL_LOSSLESS) for name in ("mlp", "lstm", "camera")),
]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize(("name", "options"), POLICIES)
async def test_a_policy(name, options, check):
    await check(loaded(name, options))


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
def test_a_token_engine(check):
    check(loaded("language").engine)
