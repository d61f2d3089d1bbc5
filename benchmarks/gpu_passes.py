"""Every kind of model on a GPU, in process: against the CPU, and with each option against none.

It takes any bundle in build/imported. MOTORPOOL_TEST_DEVICE is cuda or webgpu.
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from motorpool.core import PolicyError, RuntimeModel, new_episode_ids
from motorpool.engine import load_policy
from motorpool.engine.kv import Segments, Text
from motorpool.engine.pairs import Pairs
from motorpool.engine.text.model import LanguageModel
from tests.support import graphs, kinds, released
from tests.support.processes import ROOT

from .gpu import DEVICE, is_rehearsal
from .harness import Figure, interleaved, share

OPTIONS = ["+pinned", "+graphs", "+overlap", "+images", "+pinned+graphs+overlap+images", "+fp16"]
OPTIONS += ["+tensorrt"] * (DEVICE == "cuda")
TURN_S, TURNS = 0.1, 3
CAMERA = """
[[inputs.pixels.parts]]
from = "camera"
shape = [480, 640, 3]
image = {resize = [224, 224], fit = "stretch", model_layout = "chw", range = [0, 1]}
"""
CNN = """(float[1, 3, 224, 224] pixels) => (float[1, 7] actions) {
    a = Conv <strides = [4, 4]> (pixels, k1)  b = Relu(a)  c = Conv <strides = [4, 4]> (b, k2)
    d = GlobalAveragePool(c)  e = Flatten(d)  f = Tanh(e)  actions = MatMul(f, w) }"""

_SEEDS = itertools.count()


@dataclass(frozen=True)
class Refusal:
    what: str
    why: str
    holds: bool
    """A lossy option may be refused: that is its check at work."""

    def __str__(self) -> str:
        return f"{self.what}: NO FIGURE\n    {self.why}"


def run() -> Iterator[Figure | Refusal]:
    many, few = (4096, 16) if not is_rehearsal() else (8, 2)
    with tempfile.TemporaryDirectory() as scratch:
        cnn = graphs.write(
            Path(scratch, "cnn.onnx"), CNN, k1=(16, 3, 4, 4), k2=(32, 16, 4, 4), w=(32, 7)
        )
        for name, model, declared, rows in (
            ("Go1", released.model("playground_go1"), "", many),
            ("the G1 LSTM", released.model("unitree_g1_lstm"), "", many),
            ("a small CNN on a 480x640 camera", cnn, CAMERA, 2 * few),
        ):
            yield from _compare(
                name, _with_pairs(Path(scratch, name), model, declared), OPTIONS, rows
            )
    yield from _compare("the instructed example", kinds.source("token actions"), ["+fp16"], few)
    for path in sorted((ROOT / "build" / "imported").glob("*/policy.toml")):
        options = OPTIONS if 'model = "policy.onnx"' in path.read_text() else ["+fp16"]
        yield from _compare(f"imported {path.parent.name}", path.parent, options, few)


def _with_pairs(folder: Path, model: Path, declared: str) -> Path:
    """A bundle that a lossy option can be checked against."""
    released.write_bundle(folder, model, f"profile.atol = 0.05\n{declared}")
    policy = load_policy(folder, device="cpu")
    request = kinds.first_step(policy, 4)
    columns = request.steps, request.seeds, request.observations
    Pairs(*columns, Pairs(*columns, {}).replay(policy)).save(folder / "pairs.npz")
    return folder


def _compare(name: str, source: Path, options: list[str], rows: int) -> Iterator[Figure | Refusal]:
    models, taken = {"cpu": load_policy(source, device="cpu")}, set[object]()
    for device in (DEVICE + option for option in ("", *options)):
        try:
            model = load_policy(source, device=device)
        except PolicyError as error:
            yield Refusal(f"{name}, {device}", str(error), "fp16" in device or "tensorrt" in device)
            continue
        findings = model.spec.findings
        effect = *findings.get("options", ()), findings.get("language", {}).get("precision")
        if effect not in taken:  # Otherwise it runs without the option, which has been timed.
            taken.add(effect)
            models[device] = model
    for count in (1, rows) if DEVICE in models else ():
        trials = {
            device: functools.partial(_rate, model, count) for device, model in models.items()
        }
        for trial in trials.values():
            trial()  # Plans and shaders are made for a size when it first comes.
        rates = interleaved(trials, TURNS)
        for device in [*models][1:]:
            reference = "cpu" if device == DEVICE else DEVICE
            title = f"{name}, {count:,} at once: {device}, of {reference}"
            yield share(title, rates[device], rates[reference], "rows/s", None)


def _rate(model: RuntimeModel, count: int) -> float:
    if isinstance(model, LanguageModel):
        return _decoding_rate(model, count)
    seen, done = kinds.first_step(model, count), 0

    async def call(until: float) -> None:
        nonlocal done
        while not done or time.perf_counter() < until:
            # The KV core would find a repeated observation cached.
            request = seen if model.fuses_predicts else kinds.first_step(model, count, next(_SEEDS))
            request = dataclasses.replace(request, episodes=new_episode_ids(count))
            if faults := (await model.predict(request)).faults:
                raise faults[0].error
            await model.reset_adapter(request.episodes)
            done += count

    async def two_callers() -> float:
        """So that +overlap has a second batch."""
        start = time.perf_counter()
        await asyncio.gather(call(start + TURN_S), call(start + TURN_S))
        return done / (time.perf_counter() - start)

    return asyncio.run(two_callers())


def _decoding_rate(model: LanguageModel, count: int) -> float:
    """A row is a token."""
    with contextlib.ExitStack() as stack:
        prompt = stack.enter_context(model.core.sequence(reuse=False))
        prompt.prefill(Segments(Text(range(8))))
        forks, start, done = (
            [stack.enter_context(prompt.fork()) for _ in range(count)],
            time.perf_counter(),
            0,
        )
        while not done or time.perf_counter() < start + TURN_S:
            model.core.decode(forks, [1] * count)
            done += count
        return done / (time.perf_counter() - start)
