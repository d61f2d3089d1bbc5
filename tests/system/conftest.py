import pytest


@pytest.fixture(scope="module", params=[(), ("--grpcio-only",)], ids=["default", "grpcio-only"])
def port_flags(request):
    """For the gRPC port, and for its slow twin."""
    return request.param
