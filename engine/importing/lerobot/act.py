# pyright: basic, reportMissingImports=false
"""ACT, as one graph."""

import copy
import itertools
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ...forward import CHUNK_OUTPUT
from ...onnx.preparation import WINOGRAD
from .graphs import BATCH, write_graph
from .trained import STATE, Trained, input_name


def export(trained: Trained, out: Path) -> dict[str, Any]:
    config, keys = trained.config, [*trained.vectors, *trained.cameras]
    examples = {input_name(key): torch.zeros(BATCH, *trained.shape(key)) for key in keys}
    write_graph(_Act(trained), examples, [CHUNK_OUTPUT], out / "policy.onnx", marks=[WINOGRAD])
    decay = config.temporal_ensemble_coeff
    return {
        "model": "policy.onnx",
        "horizon": config.n_action_steps,
        **({} if decay is None else {"ensemble": decay}),
        "inputs": {input_name(key): {"parts": [trained.part(key)]} for key in keys},
        "action": trained.action(),
    }


class _Act(torch.nn.Module):
    """ACT's forward pass, rewritten for export: LeRobot's makes a tensor for each feature pixel."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.model = model = trained.policy.model
        self.projections = torch.nn.ModuleList(
            model.encoder_robot_state_input_proj
            if key == STATE
            else model.encoder_env_state_input_proj
            for key in trained.vectors
        )
        self.backbone = _folded(model.backbone) if trained.cameras else None

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        model, rows = self.model, inputs[0].shape[0]
        # Outside training the latent is zero, so its projection is the bias.
        tokens = [model.encoder_latent_input_proj.bias.expand(1, rows, -1)]
        tokens += [
            layer(vector)[None] for layer, vector in zip(self.projections, inputs, strict=False)
        ]
        places = [model.encoder_1d_feature_pos_embed.weight[:, None]]
        for image in inputs[len(self.projections) :]:
            assert self.backbone is not None
            features, project = (
                self.backbone(image)["feature_map"],
                model.encoder_img_feat_input_proj,
            )
            pixels = features.flatten(2).permute(2, 0, 1)
            tokens.append(functional.linear(pixels, project.weight.flatten(1), project.bias))
            grid = model.encoder_cam_feat_pos_embed(torch.zeros(1, 1, *features.shape[2:]))
            places.append(grid.flatten(2).permute(2, 0, 1))
        place, queries = torch.cat(places), model.decoder_pos_embed.weight[:, None]
        decoded = model.decoder(
            torch.zeros(len(queries), rows, queries.shape[-1]),
            model.encoder(torch.cat(tokens), pos_embed=place),
            decoder_pos_embed=queries,
            encoder_pos_embed=place,
        )
        return model.action_head(decoded.transpose(0, 1))


def _folded(backbone: torch.nn.Module) -> torch.nn.Module:
    """A copy of a ResNet with each frozen batch norm folded into the convolution before it."""
    backbone = copy.deepcopy(backbone).eval()
    for parent in [*backbone.modules()]:
        for (first, layer), (second, norm) in itertools.pairwise([*parent.named_children()]):
            if isinstance(layer, torch.nn.Conv2d) and hasattr(norm, "running_var"):
                setattr(parent, first, torch.nn.utils.fuse_conv_bn_eval(layer, norm))
                setattr(parent, second, torch.nn.Identity())
    return backbone
