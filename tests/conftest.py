import gc

import pytest
from hypothesis import settings

from .support import graphs, released
from .support.processes import Server

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the soak tests at full length")


def pytest_runtest_setup(item):
    if item.get_closest_marker("released") and not released.AVAILABLE:
        pytest.skip("needs the released policies: set MOTORPOOL_POLICIES")


@pytest.fixture
def no_collector():
    """As in a server, which freezes what it loaded at the start."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    graphs.mlp(folder / "mlp.onnx")
    graphs.mlp(folder / "tanh.onnx", last="Tanh")
    graphs.lstm(folder / "lstm.onnx")
    graphs.lstm(folder / "lstm2.onnx", seed=2)
    return folder


@pytest.fixture(scope="session")
def usual_policies(models):
    policies = [models / f"{name}.onnx" for name in ("mlp", "tanh", "lstm")]
    toys = [f"{name}=tests.support.toys:{name}" for name in ("obedient", "doubler", "slow_chunks")]
    return [*policies, *toys, "mock"]


@pytest.fixture(scope="session")
def server(usual_policies):
    """One real server, for the tests that leave it as it was."""
    with Server(*usual_policies) as running:
        yield running


@pytest.fixture(params=["auto", "grpc"])
def transport(request):
    return request.param
