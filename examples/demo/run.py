"""`make demo`: serves a small policy, and rolls a MuJoCo cheetah out against it over gRPC."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from motorpool.driver.rollout.recorders import headless_backend

POLICY = os.path.relpath(Path(__file__).with_name("cheetah.onnx"))
OUT = Path("runs/demo")


def motorpool(*arguments: str) -> list[str]:
    print("$ motorpool", *arguments, flush=True)
    return [sys.executable, "-m", "motorpool.cli", *arguments]


def address_of(server: subprocess.Popen[str]) -> str:
    for line in server.stderr or ():
        if not line.startswith("{"):
            print(line, end="", file=sys.stderr)
        elif (event := json.loads(line))["event"] == "ready":
            return event["grpc"]
    sys.exit("the server didn't start")


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    options = ["--episodes", "32", "--max-steps", "400", "--transport", "grpc", "--out", str(OUT)]
    if sys.platform != "linux" or os.environ.get("DISPLAY") or headless_backend():
        options += ["--video", "first", "--env-arg", "width=400", "--env-arg", "height=240"]
    else:
        print("No video: with no display, MuJoCo needs OSMesa or EGL (Debian's libosmesa6).")

    serve = motorpool("serve", POLICY, "--listen", "127.0.0.1:0", "--log-format", "json")
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            policy = f"grpc://{address_of(server)}"
            sys.exit(
                subprocess.call(
                    motorpool("rollout", "HalfCheetah-v5", "--policy", policy, *options)
                )
            )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
