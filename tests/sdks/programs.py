"""Programs that a developer may not have, but that CI must."""

import os
import shutil

import pytest


def require(program):
    if shutil.which(program) is None:
        give_up = pytest.fail if os.environ.get("MOTORPOOL_REQUIRE_TOOLS") else pytest.skip
        give_up(f"needs {program} on PATH")
