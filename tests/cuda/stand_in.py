"""Builds stand_in.c, and reads what it logs.

It shows where nodes land, and what a pass copies, launches and waits for. It shows nothing about
values or speed, nor what cuDNN would accept.

    python -m tests.cuda.stand_in FOLDER    # which has onnxruntime-gpu installed in it
"""

import contextlib
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

LIBRARIES = {
    "libcudart.so.13": "cuda*; __cuda*",
    "libcublas.so.13": "cublas[A-KM-Z]*",
    "libcublasLt.so.13": "cublasLt*",
    "libcudnn.so.9": "cudnn*",
    "libcurand.so.10": None,
    "libcuda.so.1": None,
    "libcudnn.so": None,
}
"""The names that ONNX Runtime loads, and the symbols that it expects to be versioned by each."""
LAUNCHING = re.compile(
    r"cublas.*([Gg]emm|geam|copy).*|cublasLtMatmul|cudaLaunch.*|cudaMem(cpy|set)2DAsync"
    r"|cudnn(.*Forward|.*Forward(Training|Inference)|BackendExecute|AddTensor|ReduceTensor)"
)


def build(folder):
    provider = folder / "onnxruntime" / "capi" / "libonnxruntime_providers_cuda.so"
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider], text=True)
    linked = re.findall(r" (_*cu\w+)", listing)
    looked_up = re.findall(rb"(?<=\0)cudnn[A-Z]\w+(?=\0)", provider.read_bytes())
    stubs = "".join(map(_stub, sorted({*linked, *map(bytes.decode, looked_up)})))

    (out := folder / "lib").mkdir(exist_ok=True)
    (out / "stubs.c").write_text(f"void note(const char *, ...); void *new_handle(void);\n{stubs}")
    versions = (f"{name} {{ {symbols}; }};\n" for name, symbols in LIBRARIES.items() if symbols)
    (out / "versions").write_text("".join(versions))
    sources = [Path(__file__).resolve().with_suffix(".c"), "stubs.c"]
    options = ["-shared", "-fPIC", "-Wall", "-Wl,--version-script=versions", "-o", "stand_in.so"]
    subprocess.run(["gcc", *sources, *options], cwd=out, check=True)
    for name in LIBRARIES:
        (out / name).unlink(missing_ok=True)
        (out / name).symlink_to("stand_in.so")
    (out / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Stand-in'\n")
    (out / "nvidia-smi").chmod(0o755)


def _stub(name):
    """It is weak, so a function of the same name in stand_in.c wins."""
    body = ""
    if "Create" in name:
        body = "*first = new_handle();"
    elif LAUNCHING.fullmatch(name):
        body = f'note("launch {name}");'
    return f"__attribute__((weak)) int {name}(void **first) {{ {body} return 0; }}\n"


@contextlib.contextmanager
def calls():
    """Afterwards it has, for each kind of call made meanwhile, a list of their details."""
    path, seen = Path(os.environ["STAND_IN_LOG"]), defaultdict(list)
    path.write_text("")
    yield seen
    for line in path.read_text().splitlines():
        kind, _, detail = line.partition(" ")
        seen[kind].append(int(detail) if detail.isdigit() else detail)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
