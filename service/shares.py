"""After a replacement, one request's rows can be on several versions."""

from functools import partial

import numpy as np

from ..adapters.spaces.matched import named
from ..core.checks import check_request
from ..core.errors import EpisodeLostError, MotorpoolError
from ..core.model import Result, unwrap
from ..core.rows import RowFault, stitch
from .requests import Decoded, Gathering, Request
from .routes import Binding


def shares(request: Request, owners: list[Binding | None]) -> list[Request]:
    """One request for each version. Once all are answered, so is this one.

    `owners` has each row's binding, or None where its episode is lost. Raises InvalidInputError.
    """
    rows = request.rows()
    if bindings := [binding for binding in dict.fromkeys(owners) if binding]:
        rows = check_request(rows, request.route.spec)
    masks = [np.array([owner is binding for owner in owners]) for binding in bindings]
    error = EpisodeLostError(
        "it was cut off by an unload, an expiry or a restart, and may have begun on other weights"
    )
    lost = [named(RowFault(row, error), rows.episodes) for row, o in enumerate(owners) if not o]
    versions = [(owner or request.binding).version.id for owner in owners]

    def answer(results: list[Result]) -> None:
        # If one share is refused the request is. Sending it again repeats the others safely.
        request.withdraw = None
        try:
            given = [*map(unwrap, results)]
            whole = stitch([*zip(masks, given, strict=True)], lost)
        except MotorpoolError as error:
            request.answer(error.with_traceback(None))
            return
        usage = whole.usage._replace(
            rows=sum(one.usage.rows for one in given), frames=sum(one.usage.frames for one in given)
        )
        request.answer(whole._replace(usage=usage, versions=versions))

    gathering, timeout_s = Gathering(len(masks), answer), request.deadline - request.arrived
    parts: list[Request] = [
        Decoded(rows.take(mask), timeout_s, partial(gathering.put, index))
        for index, mask in enumerate(masks)
    ]

    def withdraw(request: Request) -> None:
        request.withdraw = None
        for part in parts:
            part.cancel()

    request.withdraw = withdraw if parts else None
    return parts
