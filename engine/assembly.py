"""Puts a policy together from a bundle: its forward pass, its adapters, and their proof."""

import contextlib
import functools
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ..adapters.bundle.folder import MANIFEST, PAIRS, Bundle, Profile, names_factory
from ..adapters.bundle.manifest import Manifest
from ..adapters.pipeline import Pipeline
from ..core.errors import PolicyError
from ..core.host.factories import claim_modules, explain, import_factory
from ..core.model import RuntimeModel
from ..core.specs import ModelSpec
from .forward import Forward
from .options import LOSSY_OPTIONS, DeviceChoice, parse_device
from .overlapping import OverlappingPolicy
from .policy import Policy

if TYPE_CHECKING:
    from .text.checkpoint import Checkpoint
    from .text.model import LanguageModel


def load(source: str | Path, device: DeviceChoice) -> RuntimeModel:
    if Path(source).exists():
        bundle = Bundle.open(Path(source))
        if bundle.is_language_model:
            return load_language_bundle(bundle, device)
        return load_bundle(bundle, device)[0]
    if isinstance(source, str) and names_factory(source):
        return _load_factory(source)
    raise PolicyError(
        f"{str(source)!r} doesn't exist. A policy is an .onnx file, a folder with {MANIFEST}, "
        "module:factory, or mock. A server's address starts with grpc://"
    )


def load_bundle(
    bundle: Bundle, device: DeviceChoice, *, check: bool = True
) -> tuple[Policy, Profile]:
    """With `check`, a bundle that differs from its recorded profile or pairs is refused."""
    with bundle.stamps.unchanged():
        return _load_bundle(bundle, device, check=check)


def _load_bundle(bundle: Bundle, device: DeviceChoice, *, check: bool) -> tuple[Policy, Profile]:
    if bundle.manifest.decoder is not None:
        policy, profile = _kv_policy(bundle, device, check=check)
    else:
        forward, profile = _forward(bundle, device, check=check)
        with _naming(bundle):
            pipeline = Pipeline(bundle.manifest, forward.signature, bundle.statistics())
        forward.adopt(pipeline)
        kind = OverlappingPolicy if OverlappingPolicy.suits(forward, pipeline) else Policy
        policy = kind(forward, pipeline, _spec(bundle, profile, forward, pipeline))
        policy.warm_up(_warm_up_sizes(bundle, profile, forward))
    if PAIRS in profile.files:
        from .pairs import Pairs

        pairs = Pairs.load(bundle.folder / PAIRS)
        try:
            found = {"count": len(pairs.steps), "difference": pairs.verify(policy, profile)}
        except PolicyError as error:
            lossy = LOSSY_OPTIONS.intersection(policy.spec.findings["options"])
            hint = f". Run it without +{min(lossy, default='')}, or raise [profile] atol"
            raise PolicyError(f"{error}{hint * bool(lossy)}") from None
        policy.spec = replace(policy.spec, findings={**policy.spec.findings, "pairs": found})
    return policy, profile


def _warm_up_sizes(bundle: Bundle, profile: Profile, forward: Forward) -> list[int]:
    if bundle.manifest.denoiser is not None:  # A denoiser's set-up is negligible beside its steps.
        return []
    if forward.findings.get("device") != "cpu":
        return [1, 2]
    # The batching proof has warmed the graph. Replaying the pairs warms the adapters too.
    return [] if PAIRS in profile.files else [1]


def load_language_bundle(bundle: Bundle, device: DeviceChoice) -> "LanguageModel":
    """The language model alone, even where the bundle makes a policy of it."""
    from .text.model import LanguageModel

    with bundle.stamps.unchanged():
        checkpoint = _checkpoint(bundle)
        if not checkpoint.architecture.has_head:
            raise PolicyError(f"the model in {bundle.folder} gives no logits, so it writes no text")
        profile = bundle.checked_profile(checkpoint.files)
        with _naming(bundle):
            return LanguageModel(bundle, checkpoint, profile, device)


def _checkpoint(bundle: Bundle) -> "Checkpoint":
    from .text.checkpoint import SMALL_FILES, WEIGHT_FILES, Checkpoint

    folder = bundle.folder
    bundle.stamps.take(*(folder / name for name in SMALL_FILES), *folder.glob(WEIGHT_FILES))
    return Checkpoint.read(folder)


def _forward(bundle: Bundle, device: DeviceChoice, *, check: bool) -> tuple[Forward, Profile]:
    if bundle.is_python:
        profile = _profile(bundle, [], check=check)
        return _python_forward(bundle), profile
    if bundle.manifest.denoiser is not None:
        from .denoiser import DenoiserGraphs, DenoisingForward

        graphs = DenoiserGraphs.read(bundle)
        assert graphs is not None
        profile = _profile(bundle, graphs.files, check=check)
        return DenoisingForward(graphs, device), profile

    from .onnx.choosing import choose_device
    from .onnx.devices import CPU
    from .onnx.forward import OnnxForward
    from .onnx.graph import Graph

    graphs = [Graph.read(path, bundle.stamps) for path in bundle.model_paths]
    profile = _profile(bundle, bundle.files_of([graph.files for graph in graphs]), check=check)
    graph, manifest = graphs[0], bundle.manifest
    if len(graphs) > 1:
        from .onnx.joining import join

        with _naming(bundle):
            graph, manifest = join(graphs, manifest)
    del graphs  # Their weights would be held twice for the rest of the load.
    chosen, (_, options) = choose_device(device), parse_device(device)
    if chosen is CPU and "fp16" not in options:
        return OnnxForward(graph, manifest, options), profile

    from .onnx.device_forward import DeviceForward

    return DeviceForward(graph, manifest, chosen, options), profile


def _kv_policy(bundle: Bundle, device: DeviceChoice, *, check: bool) -> tuple[Policy, Profile]:
    from .denoiser import DenoiserGraphs
    from .vla.assembly import assemble

    checkpoint, graphs = _checkpoint(bundle), DenoiserGraphs.read(bundle)
    profile = _profile(bundle, [*checkpoint.files, *(graphs.files if graphs else [])], check=check)
    with _naming(bundle):
        describe = functools.partial(_spec, bundle, profile)
        return assemble(bundle, checkpoint, graphs, profile, device, describe), profile


def _spec(bundle: Bundle, profile: Profile, forward: Forward, pipeline: Pipeline) -> ModelSpec:
    if (lossy := forward.options & LOSSY_OPTIONS) and PAIRS not in profile.files:
        raise PolicyError(
            f"+{min(lossy)} changes a policy's results, so it needs a bundle with recorded pairs "
            "to be checked against. `motorpool record` makes them"
        )
    findings: dict[str, Any] = {**forward.findings, "source": " + ".join(bundle.manifest.models)}
    findings["options"] = sorted(forward.options)
    if not bundle.on_disk and (bundle.folder / MANIFEST).exists():
        ignored = f"The {MANIFEST} beside this model is not applied. To apply it, name its folder."
        findings["notes"] = [ignored, *findings["notes"]]
    return replace(
        pipeline.spec,
        reproducible=forward.reproducible,
        # A Python model can import code, and read weights, from anywhere.
        version=None if bundle.is_python else profile.version,
        findings=findings | {"plan": pipeline.describe(), "profile": msgspec.to_builtins(profile)},
    )


@contextlib.contextmanager
def _naming(bundle: Bundle) -> Generator[None]:
    try:
        yield
    except PolicyError as error:
        raise PolicyError(f"{bundle.folder / MANIFEST}: {error}") from None


def _profile(bundle: Bundle, model_files: Sequence[str], *, check: bool) -> Profile:
    return (
        bundle.checked_profile(model_files) if check else bundle.profile(model_files, pairs=False)
    )


def _python_forward(bundle: Bundle) -> Forward:
    from .python import PythonForward

    if all(declared.state is not None for declared in bundle.manifest.inputs.values()):
        raise PolicyError(f"{bundle.folder / MANIFEST}: a Python model needs its [inputs] declared")
    claim_modules(bundle.folder)
    forward = PythonForward(_make(bundle.manifest.models[0], bundle.folder), bundle.manifest)
    forward.find_signature()
    return forward


def _load_factory(name: str) -> RuntimeModel:
    from .python import PythonForward

    model = _make(name, Path.cwd(), RuntimeModel)
    if isinstance(model, RuntimeModel):
        return model
    forward = PythonForward(model, Manifest(model=name))
    findings = {"source": name, **forward.findings}
    if type(horizon := getattr(model, "horizon", 1)) is not int or horizon < 1:
        raise PolicyError(f"{name}: the callable's horizon must be a number of frames")
    spec = ModelSpec(
        horizon=horizon, stateful=False, seeded=False, reproducible=False, findings=findings
    )
    return Policy(forward, None, spec)


def _make(name: str, folder: Path, *also_allowed: type) -> Any:
    try:
        model = import_factory(name, folder)()
    except Exception as error:
        raise PolicyError(f"{name} failed: {explain(error)}") from error
    if not callable(model) and not isinstance(model, also_allowed):
        raise PolicyError(f"{name} must return a batched callable, not {type(model).__name__}")
    return model
