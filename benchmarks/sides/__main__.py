"""python -m benchmarks.sides serve|load MODULE, with pickled jobs on standard input."""

import importlib
import os
import pickle
import sys
import traceback


def main(role: str, name: str) -> None:
    side = importlib.import_module(f"{__package__}.{name}")
    if role == "serve":
        side.serve(pickle.load(sys.stdin.buffer))
        return

    from .. import loads

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # So that nothing that a library prints is taken for a reply.

    def exchange(message: object) -> object:
        pickle.dump(message, replies)
        replies.flush()
        try:
            return pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)

    loads.serve(side, exchange)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        traceback.print_exc()
        print(type(error).__name__, *str(error).split(), file=sys.stderr, flush=True)
        os._exit(1)  # A client's threads may be stuck.
