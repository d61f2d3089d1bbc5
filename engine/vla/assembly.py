"""Puts a policy on the KV core together from its bundle."""

from collections.abc import Callable

from ...adapters.bundle.folder import Bundle, Profile
from ...adapters.pipeline import Pipeline
from ...core.errors import PolicyError
from ...core.specs import ModelSpec
from ..denoiser import Denoiser, DenoiserGraphs
from ..options import DeviceChoice
from ..text.checkpoint import Checkpoint
from ..text.model import LanguageModel
from .expert import ExpertHead
from .forward import KvForward
from .policy import KvPolicy, TokenPolicy
from .prompt import Prompt
from .tokens import TokenHead


def assemble(
    bundle: Bundle,
    checkpoint: Checkpoint,
    graphs: DenoiserGraphs | None,
    profile: Profile,
    choice: DeviceChoice,
    describe: Callable[[KvForward, Pipeline], ModelSpec],
) -> KvPolicy:
    manifest = bundle.manifest
    model = LanguageModel(bundle, checkpoint, profile, choice)
    prompt = Prompt(manifest, model, checkpoint.weights)
    placement = model.placement
    if graphs is not None:
        denoiser = Denoiser(graphs, model.device)
        placement += denoiser.compare_with_cpu()
        head, kind = ExpertHead(denoiser, model.core), KvPolicy
    else:
        assert manifest.tokens is not None
        head, kind = TokenHead(manifest.tokens, model), TokenPolicy
    forward = KvForward(model, prompt, head, placement)
    pipeline = Pipeline(prompt.manifest, forward.signature, bundle.statistics())
    if manifest.guard is not None and isinstance(head, TokenHead):
        if stray := manifest.action.given("rotation", "choose"):
            raise PolicyError(f"guard: it can't judge an action that has a {stray[0]} to come")
        head.guard(manifest.guard, pipeline.action_size or 0)
    return kind(forward, pipeline, describe(forward, pipeline), model)
