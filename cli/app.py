"""The commands. Each is imported only when it is run."""

import importlib.metadata
import keyword

from cyclopts import App, Parameter

app = App(
    name="motorpool",
    help="A robot policy server: batched, and the same result as running alone.",
    version=lambda: importlib.metadata.version("motorpool"),
    default_parameter=Parameter(negative=()),
)

for name, place, text in (
    ("serve", "serve", "Serve policies over gRPC."),
    ("rollout", "rollout", "Evaluate a policy in Gymnasium envs."),
    ("inspect", "inspect", "Show what a policy reads and gives, and what was decided at load."),
    ("compare", "compare", "Say whether run B is better than run A."),
    ("record", "record", "Record a bundle's profile, and the pairs that prove it at each load."),
    ("import", "language", "Turn a LeRobot or language model's checkpoint into a bundle."),
    ("generate", "language", "Print a language model's answer."),
    ("load", "admin", "Load or replace a model on a running server."),
    ("unload", "admin", "Unload a model from a running server."),
):
    function = name + "_" * keyword.iskeyword(name)
    app.command(f"{__package__}.{place}:{function}", name=name, help=text)
