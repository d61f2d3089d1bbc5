"""Puts a policy together from a bundle: its forward pass, its adapters, and their proof."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ..adapters.bundle import MANIFEST, PAIRS, Bundle, Profile, names_factory
from ..adapters.manifest import Manifest
from ..adapters.plan import Plan, Signature
from ..core.errors import PolicyError
from ..core.factories import claim_modules, explain, import_factory
from ..core.model import RuntimeModel
from ..core.specs import ModelSpec
from .forward import Forward
from .loading import DeviceChoice
from .pairs import Pairs
from .policy import Policy
from .python import PythonForward

if TYPE_CHECKING:
    from .text.model import LanguageModel


def load(source: str | Path, device: DeviceChoice) -> RuntimeModel:
    if Path(source).exists():
        bundle = Bundle.open(Path(source))
        if bundle.manifest.decoder is not None:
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
    if bundle.is_python:
        profile = _profile(bundle, [], check=check)
        forward, signature = _python_forward(bundle)
    else:
        from .onnx.forward import OnnxForward
        from .onnx.graph import Graph

        graph = Graph.read(bundle.model_path)
        folder = Path(bundle.manifest.model).parent
        profile = _profile(
            bundle, [(folder / name).as_posix() for name in graph.files], check=check
        )
        forward = OnnxForward(graph, bundle.manifest, device)
        signature = forward.signature

    try:
        plan = Plan(bundle.manifest, signature, bundle.statistics())
    except PolicyError as error:
        raise PolicyError(f"{bundle.folder / MANIFEST}: {error}") from None
    findings: dict[str, Any] = {"source": bundle.manifest.model, **forward.findings}
    if not bundle.on_disk and (bundle.folder / MANIFEST).exists():
        ignored = f"The {MANIFEST} beside this model is not applied. To apply it, name its folder."
        findings["notes"] = [ignored, *findings["notes"]]
    findings |= {"plan": plan.describe(), "profile": msgspec.to_builtins(profile)}
    spec = replace(
        plan.spec,
        reproducible=forward.reproducible,
        # A Python model can import code, and read weights, from anywhere.
        version=None if bundle.is_python else profile.version,
        findings=findings,
    )
    policy = Policy(forward, plan, spec)
    policy.warm_up([1, 2])
    if PAIRS in profile.files:
        pairs = Pairs.load(bundle.folder / PAIRS)
        findings["pairs"] = {"count": len(pairs.steps), "difference": pairs.verify(policy, profile)}
    return policy, profile


def load_language_bundle(bundle: Bundle, device: DeviceChoice) -> "LanguageModel":
    from .text.checkpoint import Checkpoint
    from .text.model import LanguageModel

    manifest = bundle.manifest
    if stray := [*manifest.given("statistics", "horizon", "action"), *manifest.inputs]:
        raise PolicyError(
            f"{bundle.folder / MANIFEST}: {stray[0]} doesn't apply to a language model"
        )
    checkpoint = Checkpoint.read(bundle.folder)
    return LanguageModel(bundle, checkpoint, bundle.checked_profile(checkpoint.files), device)


def _profile(bundle: Bundle, model_files: Sequence[str], *, check: bool) -> Profile:
    return (
        bundle.checked_profile(model_files) if check else bundle.profile(model_files, pairs=False)
    )


def _python_forward(bundle: Bundle) -> tuple[Forward, Signature]:
    if all(declared.state is not None for declared in bundle.manifest.inputs.values()):
        raise PolicyError(f"{bundle.folder / MANIFEST}: a Python model needs its [inputs] declared")
    claim_modules(bundle.folder)
    forward = PythonForward(_make(bundle.manifest.model, bundle.folder), bundle.manifest)
    return forward, forward.signature()


def _load_factory(name: str) -> RuntimeModel:
    model = _make(name, Path.cwd(), RuntimeModel)
    if isinstance(model, RuntimeModel):
        return model
    forward = PythonForward(model, Manifest(model=name))
    findings = {"source": name, **forward.findings}
    return Policy(forward, None, ModelSpec(stateful=False, seeded=False, findings=findings))


def _make(name: str, folder: Path, *also_allowed: type) -> Any:
    try:
        model = import_factory(name, folder)()
    except Exception as error:
        raise PolicyError(f"{name} failed: {explain(error)}") from error
    if not callable(model) and not isinstance(model, also_allowed):
        raise PolicyError(f"{name} must return a batched callable, not {type(model).__name__}")
    return model
