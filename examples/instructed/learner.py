"""The policy in PyTorch: a tiny Llama that reads an instruction and states, and writes bins."""

import math
from pathlib import Path

import torch
from arm import FRAME
from safetensors.torch import save_file
from tasks import INSTRUCTIONS
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

# These restate policy.toml, and the recorded pairs show that the two agree.
CONTEXT_STEPS = 4
NUM_FRAMES = 2
LEVELS = torch.linspace(-1, 1, 41, dtype=torch.float64).float()  # Token i stands for level i.
LOW = torch.tensor([-1, -1, -0.9, -1])

CENTRE = torch.tensor([0, 0.7, 0.1, 0.7, 0, 0.7, 0.1, 0, 0.7, 0.1])  # Mid-scene, gripper ajar.
LABEL_SPREAD = 0.07  # A label is spread over nearby bins, which teaches their order.


def featurise(centred: Tensor) -> Tensor:
    """Add the offsets that the experts steer by, and scale. Must stay linear, to be exported."""
    hand, gripper, puck, goal = centred.split([3, 1, 3, 3], dim=-1)
    return torch.cat([5 * hand, 4 * gripper, 5 * puck, 30 * (puck - hand), 10 * (goal - hand)], -1)


def make_tokenizer() -> Tokenizer:
    """A token for each bin, and then for each word."""
    words = sorted({word for text in INSTRUCTIONS.values() for word in text.split()})
    names = [*(f"<{level}>" for level in range(len(LEVELS))), "<end>", "<unknown>", *words]
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


class Learner(nn.Module):
    """`told` is [n] indices into INSTRUCTIONS, and `frames` is [n, steps, 10], oldest first."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = make_tokenizer()
        # The instructions are equally long, so a batch needs no padding.
        self.words = torch.tensor([self.tokenizer.encode(t).ids for t in INSTRUCTIONS.values()])
        config = LlamaConfig(
            architectures=["LlamaForCausalLM"],
            vocab_size=self.tokenizer.get_vocab_size(),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=3,
            num_attention_heads=4,
            max_position_embeddings=64,
            initializer_range=0.08,
            bos_token_id=None,
            eos_token_id=self.tokenizer.token_to_id("<end>"),
        )
        self.llama = LlamaForCausalLM(config)
        self.projection = nn.Linear(len(featurise(CENTRE)), config.hidden_size)

    def forward(self, told: Tensor, frames: Tensor, tokens: Tensor) -> Tensor:
        """[n, t + 1, bins]: the logits after the prompt, and after each of [n, t] tokens."""
        embed = self.llama.get_input_embeddings()
        states = self.projection(featurise(frames - CENTRE))
        embeddings = torch.cat([embed(self.words[told]), states, embed(tokens)], dim=1)
        logits = self.llama(inputs_embeds=embeddings, use_cache=False).logits
        return logits[:, -tokens.shape[1] - 1 :, : len(LEVELS)]

    def loss(self, told: Tensor, frames: Tensor, chunks: Tensor) -> Tensor:
        distances = (chunks.flatten(1)[..., None] - LEVELS) / LABEL_SPREAD
        targets = torch.softmax(-(distances**2) / 2, dim=-1)
        logits = self(told, frames, targets.argmax(-1)[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))

    @torch.no_grad()
    def act(self, told: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Greedy [n, frames, 4] chunks for episodes so far, and [n] narrowest wins of a logit."""
        context = frames[:, (frames.shape[1] - 1) // CONTEXT_STEPS * CONTEXT_STEPS :]
        tokens, margins = torch.empty((len(told), 0), dtype=torch.long), []
        for low in LOW.repeat(NUM_FRAMES):
            best = self(told, context, tokens)[:, -1].masked_fill(low > LEVELS, -math.inf).topk(2)
            tokens = torch.cat([tokens, best.indices[:, :1]], dim=1)
            margins.append(best.values[:, 0] - best.values[:, 1])
        return LEVELS[tokens].unflatten(1, (NUM_FRAMES, -1)), torch.stack(margins).amin(0)

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        # Centring, featurising and projecting are all affine, so they make one layer.
        weight = self.projection.weight @ featurise(torch.eye(len(FRAME))).T
        bias = self.projection.bias - weight @ CENTRE
        projection = {"projections.frame.weight": weight, "projections.frame.bias": bias}
        save_file(self.llama.state_dict() | projection, folder / "model.safetensors")
        self.llama.config.save_pretrained(folder)
        self.tokenizer.save(str(folder / "tokenizer.json"))
