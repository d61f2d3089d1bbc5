"""Bearer tokens, as the server and its clients read them."""

import os
import re
from pathlib import Path

from ..errors import InvalidInputError

TOKEN_VARIABLE = "MOTORPOOL_TOKEN"
ADMIN_TOKEN_VARIABLE = "MOTORPOOL_ADMIN_TOKEN"


def read_tokens(path: Path | None, variable: str) -> list[str]:
    """From a file with one on each line or, with no file, from an environment variable."""
    if path is None:
        value = os.environ.get(variable, "").strip()
        return [check_token(value, variable)] if value else []
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidInputError(f"{path} can't be read as UTF-8 text: {error}") from None
    tokens = [
        check_token(line.strip(), f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip() and not line.lstrip().startswith("#")
    ]
    if not tokens:
        raise InvalidInputError(f"{path} holds no token")
    return tokens


def check_token(token: str, where: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._~+/=-]{1,1024}", token):
        raise InvalidInputError(f"{where}: a token is up to 1,024 letters, digits and ._~+/=-")
    return token
