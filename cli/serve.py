"""motorpool serve"""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from ..core.errors import InvalidInputError, nearest
from ..core.host import loops
from ..core.nesting import parse_renames
from ..core.wire.tokens import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE, read_tokens
from ..engine import DeviceChoice, load_policy
from ..engine.loading import needing_extra
from ..engine.options import parse_device
from ..service.limits import Limits
from ..service.security import Address, Security, Tls
from .options import default_alias

_Secure = Parameter(group="Security")
_Wires = Parameter(group="Other clients")
_DEFAULT_LIMITS = Limits()


def serve(
    *policies: str,
    listen: str = "127.0.0.1:7733",
    device: DeviceChoice = "auto",
    http: str | None = None,
    openpi: Annotated[str | None, _Wires] = None,
    openpi_episodes: Annotated[str | None, _Wires] = None,
    openpi_metadata: Annotated[Path | None, _Wires] = None,
    vla_eval: Annotated[str | None, _Wires] = None,
    rename: Annotated[tuple[str, ...], _Wires] = (),
    models_dir: Path | None = None,
    log_format: Literal["console", "json"] = "console",
    drain_s: float = 10.0,
    grpcio_only: bool = False,
    token_file: Annotated[Path | None, _Secure] = None,
    admin_token_file: Annotated[Path | None, _Secure] = None,
    tls_cert: Annotated[Path | None, _Secure] = None,
    tls_key: Annotated[Path | None, _Secure] = None,
    allow_unauthenticated: Annotated[bool, _Secure] = False,
    limits: Annotated[Limits, Parameter(name="*", group="Limits")] = _DEFAULT_LIMITS,
) -> None:
    """Serve policies over gRPC.

    Parameters
    ----------
    policies
        Each is POLICY or ALIAS=POLICY: an .onnx file, a bundle's folder, module:factory, or mock.
    listen
        HOST:PORT for gRPC. Port 0 takes a free one, which the log gives.
    device
        cpu, cuda or webgpu. auto takes a GPU if there is one, and its extra is installed.
        Options may follow, as in cuda+graphs+pinned.
    http
        HOST:PORT for health, readiness, metrics, the listing and a JSON predict.
    openpi
        HOST:PORT, or ALIAS=HOST:PORT, for openpi's clients.
    openpi_episodes
        They ask at every step, and mark episodes by: connection, roboarena, behavior or key:NAME.
    openpi_metadata
        A JSON file, to greet them with.
    vla_eval
        HOST:PORT, or ALIAS=HOST:PORT, for the vla-eval harness.
    rename
        THEIRS=OURS: the policy's name for one of those clients' observation keys.
    models_dir
        The folder that `motorpool load` picks models from.
    log_format
        Of the log on standard error.
    drain_s
        How long running episodes may go on after SIGTERM.
    grpcio_only
        Have grpcio serve predicts too. It is slower.
    token_file
        Clients' bearer tokens, one a line. By default MOTORPOOL_TOKEN.
    admin_token_file
        The token for loading and unloading. By default MOTORPOOL_ADMIN_TOKEN.
    tls_cert
        A PEM certificate, which turns TLS on for every port.
    tls_key
        Its PEM key.
    allow_unauthenticated
        Listen beyond loopback even with no token.
    """
    with needing_extra():
        from ..adapters.bundle.manifest import read_json
        from ..service import server
        from ..service.logs import configure_logging
        from ..service.models import check_alias

    parse_device(device)
    if (tls_cert is None) != (tls_key is None):
        raise InvalidInputError("TLS needs both --tls-cert and --tls-key")
    settings = server.Settings(
        listen=Address.parse(listen),
        http=None if http is None else Address.parse(http),
        openpi=None if openpi is None else server.Listener.parse(openpi),
        vla_eval=None if vla_eval is None else server.Listener.parse(vla_eval),
        openpi_episodes=openpi_episodes,
        openpi_metadata=openpi_metadata and read_json(openpi_metadata),
        renames=parse_renames(rename),
        limits=limits,
        security=Security(
            tokens=frozenset(read_tokens(token_file, TOKEN_VARIABLE)),
            admin_tokens=frozenset(read_tokens(admin_token_file, ADMIN_TOKEN_VARIABLE)),
            tls=Tls(tls_cert, tls_key) if tls_cert and tls_key else None,
            allow_unauthenticated=allow_unauthenticated,
        ),
        models_dir=models_dir,
        device=device,
        drain_s=drain_s,
        grpcio_only=grpcio_only,
    )
    if not policies and models_dir is None:
        raise InvalidInputError("name a policy to serve, such as policy.onnx or mock")
    sources: dict[str, str] = {}
    for alias, source in map(with_alias, policies):
        check_alias(alias)
        if alias in sources:
            raise InvalidInputError(
                f"two policies would be called {alias!r}; name them as ALIAS=POLICY"
            )
        sources[alias] = source
    for listener in filter(None, (settings.openpi, settings.vla_eval)):
        if listener.alias is not None and listener.alias not in sources and models_dir is None:
            raise InvalidInputError(
                f"no policy is called {listener.alias!r}: {nearest(listener.alias, sources)}"
            )

    configure_logging(log_format)
    models = {alias: load_policy(source, device=device) for alias, source in sources.items()}
    loops.run(server.serve(models, settings))


def with_alias(argument: str) -> tuple[str, str]:
    """The alias and the policy. By default the alias is the file's stem, or its folder's name."""
    alias, equals, source = argument.partition("=")
    path = Path(argument)
    if equals and not path.exists():  # Checkpoints are often called such as epoch=3.onnx.
        # A shell leaves the tilde of ALIAS=~/policy.onnx alone.
        return alias, str(Path(source).expanduser()) if source.startswith("~") else source
    path = path.absolute().resolve() if path.name in ("", "..") else path.absolute()
    name = path.stem if path.suffix in (".onnx", ".toml") else path.name
    if name in ("policy", "model"):
        name = path.parent.name or name
    return default_alias(name), argument
