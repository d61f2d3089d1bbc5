"""motorpool inspect"""

from collections.abc import Mapping
from json import dumps
from typing import Any

from ..core.errors import UnknownModelError, nearest
from ..core.specs import describe
from ..core.summary import summarize
from ..driver.transport.catalog import list_models
from ..driver.transport.endpoint import is_url
from ..engine import DeviceChoice, load_policy
from .options import ServerOptions
from .output import show, table

_DEFAULTS = ServerOptions()


def inspect(
    policy: str,
    /,
    *,
    json: bool = False,
    device: DeviceChoice = "auto",
    options: ServerOptions = _DEFAULTS,
) -> None:
    """Show what a policy reads and gives, and what was decided at load.

    Parameters
    ----------
    policy
        An .onnx file, a bundle's folder, module:factory, mock, or grpc://HOST:PORT[/ALIAS].
    json
        Print JSON. For a server with no alias given, it has a list under "models".
    device
        Where to load a local policy: auto, cpu, cuda or webgpu.
    """
    if not is_url(policy):
        listing, models = False, [summarize(load_policy(policy, device=device).spec)]
    else:
        endpoint = options.endpoint(policy)
        served = {model.alias: model for model in list_models(endpoint)}
        listing = endpoint.model is None
        if endpoint.model is not None and endpoint.model not in served:
            raise UnknownModelError(
                f"no model {endpoint.model!r} is served: {nearest(endpoint.model, served)}"
            )
        models = [
            {"alias": alias, **summarize(model.spec), "version": model.version}
            for alias, model in served.items()
            if endpoint.model in (None, alias)
        ]
    if json:
        print(dumps({"models": models} if listing else models[0], indent=2))
    else:
        show(["\n\n".join("\n".join(_describe(model)) for model in models) or "no model is served"])


def _describe(model: Mapping[str, Any]) -> list[str]:
    pipeline, profile, pairs = model.get("plan", {}), model.get("profile", {}), model.get("pairs")
    language = [(key.replace("_", " "), v) for key, v in model.get("language", {}).items()]
    if language and not pipeline:
        named = [(key, model.get(key)) for key in ("alias", "source", "version")]
        return table([*named, *_device(model), *language])
    batched = {True: "yes", False: "no, row by row", None: None}[model.get("batched")]
    probed = model.get("probed")
    noise = "from the episode's seed" if model["reproducible"] else "not reproducible"
    return table(
        [
            ("alias", model.get("alias")),
            ("model", model.get("source")),
            ("version", model["version"] or "no content hash"),
            ("origin", profile.get("source")),
            *_device(model),
            ("options", ", ".join(model.get("options", ())) or None),
            ("batched", f"{batched}: {model['batching']}" if "batching" in model else batched),
            *language,
            ("observations", _tensors(model["observations"])),
            *((f"input {name}", parts) for name, parts in pipeline.get("inputs", {}).items()),
            *model.get("declared", {}).items(),
            ("state", [f"{name} from {output}" for name, output in model.get("state", {}).items()]),
            ("noise", noise if model["samples"] and ("plan" in model or probed) else None),
            ("probed", "not yet: that takes a first request" if probed is False else None),
            (
                "output",
                ", ".join([*model.get("action_outputs", ()), *_meaning(profile, "output")]) or None,
            ),
            ("then", ", ".join(pipeline.get("action", ())) or None),
            ("actions", _tensors(model["actions"]) + _meaning(profile, "action")),
            (
                "chunk",
                f"{model['chunk']} frames, horizon {model['horizon']}"
                + f", ensemble {model['ensemble']}" * (model["ensemble"] is not None)
                if (model["chunk"] or 1) > 1
                else None,
            ),
            ("pairs", pairs and f"{pairs['count']} replayed, within {pairs['difference']:.1g}"),
            *(("note", note) for note in model.get("notes", ())),
        ]
    )


def _device(model: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if "card" not in model:
        return [
            ("device", model.get("device") and f"{model['device']}, {model['threads']} threads")
        ]
    difference = model["difference_from_cpu"]
    compared = f"within {difference or 0:.1g} of the CPU, as a share of the output's size"
    return [
        ("device", f"{model['device']}, on {model['card']}"),
        ("compared", None if difference is None else compared),
        ("left on the CPU", model["cpu_nodes"]),
    ]


def _tensors(tensors: list[dict[str, Any]] | None) -> list[str]:
    if tensors is None:
        return ["not declared"]
    flags = {"optional": "optional", "history": "with history", "squashed": "ends in tanh"}
    return [
        ", ".join(
            [
                f"{tensor['name']} {describe(tensor['dtype'], tensor['shape'])}".strip(),
                *(text for flag, text in flags.items() if flag in tensor),
            ]
        )
        for tensor in tensors
    ]


def _meaning(profile: Mapping[str, Any], side: str) -> list[str]:
    words = " in ".join(filter(None, profile.get(side, {}).values()))
    return [words] if words else []
