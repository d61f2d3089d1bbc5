"""Finds which infinite observations a policy takes."""

import asyncio

import numpy as np

from motorpool.core import InvalidInputError
from motorpool.driver import LaneError

from .local import connection

INF = np.inf


def refused(policy, rows):
    async def once():
        async with connection(policy).lanes(len(rows)) as lanes:
            await lanes.act(rows)

    errors = {}
    try:
        asyncio.run(once())
    except LaneError as caught:
        errors = caught.errors
    assert all(isinstance(error, InvalidInputError) for error in errors.values())
    return np.isin(np.arange(len(rows)), [*errors])


def taken(policy, size=4, huge=INF):
    """For each value: + or - if it may be huge with that sign, b for both and . for neither."""
    rows = np.ones((2 * size + 1, size))
    rows[np.arange(2 * size), np.tile(np.arange(size), 2)] = np.repeat([huge, -huge], size)
    *failed, finite_failed = refused(policy, rows)
    assert not finite_failed
    return "".join("b-+."[a + 2 * b] for a, b in zip(failed[:size], failed[size:], strict=True))
