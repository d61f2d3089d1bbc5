"""Where a checkpoint comes from."""

from pathlib import Path

from ...core.errors import PolicyError

_TRAINED = ("checkpoints/last/pretrained_model", "last/pretrained_model", "pretrained_model")
"""Where the policy is, in each of the folders that LeRobot's training writes."""


class Source:
    def __init__(self, name: str) -> None:
        self._name, self._folder = name, Path(name)
        self._local = self._folder.is_dir()
        self._folder /= next((inner for inner in _TRAINED if (self._folder / inner).is_dir()), "")
        if not self._local and (
            self._folder.exists() or name.count("/") > 1 or name.startswith((".", "/"))
        ):
            raise PolicyError(f"{name} isn't a folder")

    @property
    def origin(self) -> str:
        """The profile's `source`. For a hub id, call `fetch` first."""
        if self._local:
            return Path(self._name).resolve().name
        return f"https://huggingface.co/{self._name}/tree/{self._folder.name}"

    def fetch(self, *patterns: str) -> Path:
        """A local folder with the checkpoint's files that match the patterns."""
        if not self._local:
            import huggingface_hub

            try:
                found = huggingface_hub.snapshot_download(self._name, allow_patterns=[*patterns])
            except Exception as error:
                why = str(error).strip().partition("\n")[0]
                raise PolicyError(
                    f"{self._name!r} is no folder, and can't be fetched from the hub: {why}"
                ) from None
            self._folder = Path(found)
        return self._folder
