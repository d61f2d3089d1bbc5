"""Bundles: a folder with policy.toml, a model, its statistics and, once recorded, its profile."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from ...core.errors import PolicyError
from .foreign import explain_folder
from .manifest import MAX_MANIFEST_BYTES, Declarations, Manifest, read_manifest, read_text
from .stamps import Stamps
from .statistics import MAX_STATISTICS_BYTES, Statistics

MANIFEST = "policy.toml"
PROFILE = "profile.json"
PAIRS = "pairs.npz"

_FACTORY = re.compile(r"[\w.]+:(?!\d)[\w.]+")


class Profile(Declarations, frozen=True, kw_only=True):
    """What a policy is: its author's declarations, and the SHA-256 of each of its files."""

    format: Literal[1] = 1
    files: dict[str, str]

    @property
    def version(self) -> str:
        """A hash of what decides the policy's behaviour: not the pairs, nor the files' names."""
        digests = sorted(digest for name, digest in self.files.items() if name != PAIRS)
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    on_disk: bool
    """False for a bare model, which is taken as a bundle that declares nothing."""
    stamps: Stamps = field(default_factory=Stamps, compare=False)
    """Of the files that have been read or hashed."""

    @classmethod
    def open(cls, path: Path) -> "Bundle":
        """From a bundle's folder, its policy.toml, or a bare model file."""
        if path.is_dir():
            if not (path / MANIFEST).exists():
                models = ", ".join(str(model) for model in sorted(path.glob("*.onnx"))[:3])
                hint = f"; to serve a bare model, name its file: {models}" * bool(models)
                if not models and (kind := explain_folder(path)):
                    hint = f": it is {kind}"
                raise PolicyError(f"{path} has no {MANIFEST}{hint}")
            path /= MANIFEST
        if path.name == MANIFEST:
            stamps = Stamps()
            stamps.take(path)
            return cls(path.parent, read_manifest(path), on_disk=True, stamps=stamps)
        if path.suffix == ".toml":
            raise PolicyError(f"{path}: a bundle's declarations must be called {MANIFEST}")
        return cls(path.parent, Manifest(model=path.name), on_disk=False)

    @property
    def is_python(self) -> bool:
        models = self.manifest.models
        return self.on_disk and len(models) == 1 and names_factory(models[0])

    @property
    def is_language_model(self) -> bool:
        """Whether it is a bare language model: a decoder with no policy's prompt."""
        return self.manifest.decoder is not None and not self.manifest.prompt

    @property
    def model_paths(self) -> list[Path]:
        return [self.folder / name for name in self.manifest.models]

    def files_of(self, beside: Sequence[Sequence[str]]) -> list[str]:
        """The models' files, relative to the bundle's folder. `beside` has each model's files,
        relative to that model's own folder.
        """
        pairs = zip(self.manifest.models, beside, strict=True)
        return [(Path(model).parent / name).as_posix() for model, names in pairs for name in names]

    def statistics(self) -> Statistics:
        name = self.manifest.statistics
        return Statistics(None if name is None else self.folder / name)

    def profile(self, model_files: Iterable[str], *, pairs: bool) -> Profile:
        """The profile of the files as they are now. `model_files` are relative to the folder."""
        texts = [MANIFEST] * self.on_disk + [*filter(None, [self.manifest.statistics])]
        texts += sorted(path.name for path in self.folder.glob("*.py") if self.is_python)
        binaries = [*model_files, *[PAIRS] * pairs]
        self.stamps.take(*(self.folder / name for name in [*texts, *binaries]))
        files = {name: _hash_text(self.folder / name) for name in texts}
        files |= {name: _hash(self.folder / name) for name in binaries}
        return Profile(**msgspec.structs.asdict(self.manifest.profile), files=files)

    def checked_profile(self, model_files: Iterable[str]) -> Profile:
        """As `profile`, but refuses a bundle that has changed since its profile was recorded."""
        path = self.folder / PROFILE
        if not (self.on_disk and path.exists()):
            return self.profile(model_files, pairs=self.on_disk and (self.folder / PAIRS).exists())
        try:
            text = read_text(path, max_bytes=MAX_MANIFEST_BYTES)
            recorded = msgspec.json.decode(text, type=Profile)
        except msgspec.DecodeError as error:
            raise PolicyError(f"{path}: {error}") from None
        actual = self.profile(model_files, pairs=PAIRS in recorded.files)
        if actual != recorded:
            changed = sorted({name for name, _ in actual.files.items() ^ recorded.files.items()})
            raise PolicyError(
                f"{', '.join(changed or [PROFILE])} changed after the profile in {path} was "
                "recorded. Restore the bundle or, if the change is meant, run "
                f"`motorpool record {shlex.quote(str(self.folder))} --replace`"
            )
        return actual

    def write_profile(self, profile: Profile, *, pairs: bool) -> None:
        files = profile.files | ({PAIRS: _hash(self.folder / PAIRS)} if pairs else {})
        text = json.dumps(msgspec.to_builtins(profile) | {"files": files}, indent=2)
        (self.folder / PROFILE).write_text(text + "\n", encoding="utf-8")


def names_factory(source: str) -> bool:
    """Whether it has the form module:factory."""
    return _FACTORY.fullmatch(source) is not None


def _hash_text(path: Path) -> str:
    """Ignores a byte order mark and the kind of line end, which git and editors change unasked."""
    return hashlib.sha256(read_text(path, max_bytes=MAX_STATISTICS_BYTES).encode()).hexdigest()


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise PolicyError(f"{path} can't be read: {error.strerror}") from None
