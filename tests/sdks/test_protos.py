"""The checks that `make check` makes on the protos, and their options for other languages."""

import os
import shutil
import subprocess

import pytest

from ..support.processes import ROOT
from .programs import require


@pytest.fixture
def clone(tmp_path):
    """What the checks read, with no git history."""
    for folder in ("protos", "sdks/baseline", "sdks/include"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    for file in ("Makefile", "buf.yaml", "sdks/sdks.mk"):
        shutil.copy(ROOT / file, tmp_path / file)
    return tmp_path


def make(clone, *arguments):
    uv = os.environ.get("UV") or shutil.which("uv") or ROOT / ".tools/bin/uv"
    command = ["make", f"UV={uv}", *arguments]
    return subprocess.run(command, cwd=clone, capture_output=True, text=True)


def edit(clone, name, old, new):
    path = clone / f"protos/{name}.proto"
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


def assert_refused(clone, words):
    result = make(clone, "check-protos")
    assert result.returncode
    assert words in result.stdout, result.stdout + result.stderr


def test_make_check_includes_them(clone):
    planned = make(clone, "--dry-run", "check").stdout
    assert "buf lint" in planned
    assert "buf breaking" in planned


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("policy", "bytes seeds = 5;", "bytes seeds = 50;", '"seeds" on message "PredictRequest"'),
        ("policy", "bytes seeds = 5;", "uint64 seeds = 5;", "changed type"),
        ("policy", "bytes seeds = 5;", "bytes noise = 5;", "changed name"),
        ("policy", "ERROR_KIND_TOO_LARGE = 6;", "", 'enum value "6"'),
        ("policy", "rpc Reset(ResetRequest) returns (ResetResponse);", "", 'RPC "Reset"'),
        ("text", "(stream GenerateResponse)", "(GenerateResponse)", "server streaming"),
        ("text", '"TextProto"', '"Text"', "java_outer_classname"),
    ],
)
def test_a_breaking_change_is_caught(clone, name, old, new, words):
    edit(clone, name, old, new)
    assert_refused(clone, words)


def test_a_lint_error_is_caught(clone):
    edit(clone, "policy", "ResetResponse {}", "ResetResponse { uint32 numDropped = 1; }")
    assert_refused(clone, "lower_snake_case")


def test_an_addition_passes_and_is_guarded_once_the_baseline_moves(clone):
    old, new = "ResetResponse {}", "ResetResponse { uint32 dropped = 1; }"
    edit(clone, "policy", old, new)
    result = make(clone, "check-protos", "proto-baseline")
    assert result.returncode == 0, result.stdout + result.stderr
    edit(clone, "policy", new, old)
    assert_refused(clone, '"dropped" on message "ResetResponse" was deleted')


@pytest.mark.parametrize(
    ("language", "files", "declaration"),
    [
        ("csharp", ["Policy.cs", "Text.cs"], "namespace Motorpool.V1 {"),
        ("go", ["motorpool/v1/policy.pb.go", "motorpool/v1/text.pb.go"], "package motorpoolv1\n"),
        (
            "java",
            [f"motorpool/v1/{name}.java" for name in ("PolicyProto", "TextProto", "Tensor")],
            "package motorpool.v1;",
        ),
    ],
)
def test_other_languages_generate_into_their_packages(tmp_path, language, files, declaration):
    if language == "go":
        require("protoc-gen-go")
    include = ROOT / "sdks/include"
    protos = include.glob("motorpool/protos/*.proto")
    subprocess.run(["protoc", f"-I{include}", f"--{language}_out={tmp_path}", *protos], check=True)
    for file in files:
        assert declaration in (tmp_path / file).read_text()
