"""What the names of a graph's inputs and outputs say."""

import re

_MEMORY = re.compile(r"[hc][xn]?|hidden|cell|recurrent|rnn|lstm|gru|memory|carry|states?|\d+")
_IN_WORDS = {"in", "ins", "input", "prev", "0"}
_OUT_WORDS = {"out", "outs", "output", "next", "new", "n"}
_PAST_WORDS = {"last", "prev", "previous", "history", "buffer", "h"}
_MEASURED_WORDS = {
    *("pos", "position", "positions", "vel", "velocity", "velocities", "pose", "effort", "torque"),
    *("torques", "target", "targets", "command", "commands", "obs", "observation"),
    *("action", "actions"),
}
_GENERATED = re.compile(
    r"\d+|onnx::.*|/.*|.*\.\d+|(getitem|view|linear|sum|add|mul|div|sub|tanh|argmax|round|stack"
    r"|cat|squeeze|unsqueeze|reshape|expand|addmm|clamp|clone|to|_to_copy|gemm|val)(_\d+)*"
)


def words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"^([hc])n$", r"\1_n", name.lower()))


def plain(name: str) -> str:
    """Without the ".1" that PyTorch adds to an input whose name is taken."""
    return re.sub(r"\.\d+$", "", name)


def is_generated(name: str) -> bool:
    """Whether the exporter made the name up, from an op or a counter."""
    return _GENERATED.fullmatch(name) is not None


def suggests_memory(name: str) -> bool:
    """Whether the name suggests recurrent state. A bare "state" is often the robot's own."""
    return any(_MEMORY.fullmatch(word) for word in words(name) if _is_telling(word))


def state_pairs(inputs: list[str], outputs: list[str]) -> dict[str, str]:
    """For each input whose name says that it is state, the output that feeds it."""
    by_stem = {_stem(name, _OUT_WORDS): name for name in outputs}
    pairs: dict[str, str] = {}
    for name in inputs:
        for spelling in (name, plain(name)):
            stem = _stem(spelling, _IN_WORDS)
            # A bare "state" needs an "in": it may be the robot's, with a predicted next one as
            # output.
            if stem and stem in by_stem and ({*stem} - {"state", "states"} or "in" in name.lower()):
                pairs.setdefault(name, by_stem[stem])
        # rl_games' LSTM has "out_state" as both an input and an output.
        if plain(name) == "out_state" != name and "out_state" in outputs:
            pairs[name] = "out_state"
    return pairs


def feedback_pairs(inputs: list[str], outputs: list[str]) -> dict[str, str]:
    """Pairs of NAME_in and NAME_out, which is how LEAPP names an input and an output that shared a
    name.

    Such a pair is state, unless its name suggests a measurement and a command, as `joint_pos` does.
    """
    pairs: dict[str, str] = {}
    for name in inputs:
        stem, said = name.removesuffix("_in"), {*words(name)}
        remembered = said & _PAST_WORDS or not said & _MEASURED_WORDS
        if stem != name and f"{stem}_out" in outputs and remembered:
            pairs[name] = f"{stem}_out"
    return pairs


def _is_telling(word: str) -> bool:
    return word != "state" and not word.isdigit()


def _stem(name: str, markers: set[str]) -> tuple[str, ...]:
    """The words of a state's name, less the one that marks its direction; none for other names."""
    stem = words(name)
    spelt = [word for word in stem if word in markers and not word.isdigit()]
    marker = (spelt or [word for word in stem if word in markers] or [None])[0]
    if marker is not None:
        stem.remove(marker)
    is_state = all(map(_MEMORY.fullmatch, stem)) and not all(map(str.isdigit, stem))
    return tuple(stem) if is_state else ()
