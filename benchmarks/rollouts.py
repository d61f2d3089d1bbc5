"""HalfCheetah rollouts on 128 lanes in two workers, served and from a local file."""

from collections.abc import Iterator

from tests.support import released

from . import field, models
from .answers import WrongAnswerError, check_close
from .contest import Entry, Results, contest
from .harness import Figure
from .running import Running, Side, SideError, Turn
from .sides import Load

POLICY = released.model("sb3_sac_halfcheetah")
WORKERS, LANES = 2, 128

_SPREAD = {"processes": WORKERS}
LIMIT = Side("plain loops, model in process", None, "in_process", [_SPREAD])
BARE_TCP = Side("plain loops, model behind a bare socket", "bare_tcp", "bare_tcp", [_SPREAD])
LOCAL = Side("motorpool (local file)", None, "ours")
OPENPI = Side("openpi, batched by hand", "openpi", "openpi", [_SPREAD | {"uvloop": True}])
RLMESH = Side("RLMesh, its own vector loop", None, "rlmesh_vector", [_SPREAD])
RLMESH_BY_HAND = Side("RLMesh, batched by hand", "rlmesh", "rlmesh", [_SPREAD])


def run() -> Iterator[Results | Figure]:
    load = Load(
        model=models.cheetah(), env="HalfCheetah-v5", clients=WORKERS, lanes=LANES // WORKERS
    )
    with Running(LIMIT, _SPREAD, load) as limit:
        expected = limit.run(load).returns

    def checked(entry: Entry) -> Turn:
        # A peer's NumPy may round a reward otherwise. One wrong action moves a return far more.
        tolerance = 1e-6 if entry.side.is_peer else 0
        try:
            check_close((turn := entry.run()).returns, expected, "a return", tolerance=tolerance)
        except WrongAnswerError as error:
            raise SideError(error) from None
        return turn

    served = _, tcp = field.motorpool()
    sides = [LIMIT, BARE_TCP, *served, LOCAL, OPENPI, RLMESH, RLMESH_BY_HAND]
    yield (results := contest(f"a rollout of {LANES} lanes", sides, load, take_turn=checked))
    yield from results.compare(served, [RLMESH])
    yield from results.compare(served, [RLMESH_BY_HAND])
    yield from results.compare(served, [OPENPI], at_least=1)
    yield from results.compare(served, [LIMIT], at_least=0.85, judged=tcp)
    yield from results.compare([BARE_TCP], [LIMIT])
    yield from results.compare([tcp], [BARE_TCP])
    yield from results.compare([LOCAL], [LIMIT], at_least=0.9)
