"""A Hugging Face checkpoint's files: in a folder to import, or as a bundle holds them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...adapters.bundle.manifest import read_json, read_text
from ...core.errors import PolicyError
from ..kv.architecture import Architecture
from ..kv.weights import Weights
from .chat import ChatTemplate
from .tiling import Tiling
from .tokenizer import Tokenizer
from .vision import VisionShape

CONFIG = "config.json"
SMALL_FILES = (
    CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)
WEIGHT_FILES = "model*.safetensors"
_MAX_BYTES = 2**28


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    files: list[str]
    architecture: Architecture
    vision: VisionShape | None
    tiling: Tiling | None
    """How a chat's images are cut up."""
    weights: Weights
    tokenizer: Tokenizer
    template: ChatTemplate
    end_tokens: list[int]
    """The first is the one that ends a turn."""

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        """Raises PolicyError for anything that is missing, or isn't implemented."""
        config = read_json(folder / CONFIG)
        architecture = Architecture.from_config(config)
        if not (weight_files := sorted(folder.glob(WEIGHT_FILES))):
            raise PolicyError(f"{folder} has no {WEIGHT_FILES}. Pickled weights are never read")
        present = [name for name in SMALL_FILES if (folder / name).exists()]

        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / f"{name}.json") if f"{name}.json" in present else {}

        settings, generation = optional("tokenizer_config"), optional("generation_config")
        shapes, vision, tiling = architecture.tensor_shapes(), None, None
        if architecture.has_vision:
            vision = VisionShape.from_config(config)
            shapes |= vision.tensor_shapes(architecture.hidden_size)
            processor = optional("processor_config").get("image_processor")
            if processor := processor or optional("preprocessor_config"):
                tiling = Tiling.from_config(processor)
        definition = read_text(folder / "tokenizer.json", max_bytes=_MAX_BYTES)
        try:
            tokenizer = Tokenizer(definition)
        except Exception as error:
            raise PolicyError(f"{folder / 'tokenizer.json'} can't be read: {error}") from None

        source = (settings | optional("chat_template")).get("chat_template")
        if "chat_template.jinja" in present:
            source = read_text(folder / "chat_template.jinja", max_bytes=_MAX_BYTES)
        elif isinstance(source, list):
            source = next(
                (named["template"] for named in source if named["name"] == "default"), None
            )
        names = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        ends = [
            i for i, token in tokenizer.added.items() if token.content == names.get("eos_token")
        ]
        for declared in (generation.get("eos_token_id"), config.get("eos_token_id")):
            listed = declared if isinstance(declared, list) else [declared]
            ends += [end for end in listed if isinstance(end, int)]
        sound = ends and all(0 <= end < architecture.vocab_size for end in ends)
        if architecture.has_head and not sound:
            raise PolicyError(f"{folder} must declare an eos_token_id within its vocabulary")
        return cls(
            files=[*present, *(path.name for path in weight_files)],
            architecture=architecture,
            vision=vision,
            tiling=tiling,
            weights=Weights(weight_files, shapes),
            tokenizer=tokenizer,
            template=ChatTemplate(source, names, tokenizer, images=tiling is not None),
            end_tokens=list(dict.fromkeys(ends)),
        )
