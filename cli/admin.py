"""motorpool load and motorpool unload"""

from collections.abc import Iterator

from ..core.wire.tokens import ADMIN_TOKEN_VARIABLE
from ..driver.transport.catalog import LoadedModel, load_model, unload_model
from .options import ServerOptions, default_alias
from .output import show

_LOADING = ServerOptions(timeout_s=600.0)


def load(
    policy: str,
    /,
    *,
    server: str = "127.0.0.1:7733",
    replace: bool = False,
    options: ServerOptions = _LOADING,
) -> None:
    """Load or replace a model on a running server. The token is MOTORPOOL_ADMIN_TOKEN.

    Parameters
    ----------
    policy
        NAME or ALIAS=NAME: an .onnx file or a bundle in the server's --models-dir. A name
        with = in it needs an alias.
    server
        HOST:PORT, or several with commas between.
    replace
        Swap the alias's model. Running episodes finish on the old one, and any client that
        can't go on to the new one is named.
    """
    alias, equals, name = policy.partition("=")
    if not equals:
        alias, name = default_alias(policy.removesuffix(".onnx")), policy
    endpoint = options.endpoint(server, variable=ADMIN_TOKEN_VARIABLE)
    for model in load_model(endpoint, alias, name, replace=replace):
        show(_report(model))


def _report(model: LoadedModel) -> Iterator[str]:
    if count := model.finishing_episodes:
        yield f"episodes that will finish on an earlier version: {count:,}"
    if count := model.num_staying:
        yield f"clients that stay on an earlier version until they connect again: {count:,}"
    for client, version, reason in model.staying:
        yield f"  {client}, on {version}: {reason}"
    if more := model.num_staying - len(model.staying):
        yield f"  and {more:,} more"
    yield f"{model.alias} is version {model.version}"


def unload(
    alias: str, /, *, server: str = "127.0.0.1:7733", options: ServerOptions = _LOADING
) -> None:
    """Unload a model from a running server. The token is MOTORPOOL_ADMIN_TOKEN.

    Parameters
    ----------
    alias
        Its episodes end, after the requests already accepted.
    server
        HOST:PORT, or several with commas between.
    """
    unload_model(options.endpoint(server, variable=ADMIN_TOKEN_VARIABLE), alias)
    show([f"{alias} is unloaded"])
