"""Printing. Names and messages come from users' files and envs, so they stay plain text."""

import re
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """With the characters that a terminal would obey shown as escapes."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def show(lines: Iterable[str]) -> None:
    print(printable("\n".join(lines)), flush=True)


def table(rows: Iterable[tuple[str, object]]) -> list[str]:
    """Labels and values in two columns. A list gets a line for each item, and None no row."""
    kept = [(label, value) for label, value in rows if value is not None and value != []]
    width = max(len(label) for label, _ in kept) + 2
    lines: list[str] = []
    for label, value in kept:
        text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
        lines.append(label.ljust(width) + text.replace("\n", "\n" + " " * width))
    return lines
