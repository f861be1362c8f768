"""The body that the GPT and the vision transformer share."""

import torch
from torch import Tensor, nn

INITIAL_SCALE = 0.02


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        # Written out, as scaled_dot_product_attention's backward pass is slow on a CPU in bfloat16.
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = query * query.shape[-1] ** -0.5 @ key.mT + mask.to(query.dtype)
        x = x + self.mix((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return x + self.perceptron(x)  # type: ignore[no-any-return]


class Transformer(nn.Module):
    """Pre-norm, with learned positions. A causal one predicts at each position, and any other from their mean."""

    mask: Tensor

    def __init__(
        self, embedding: nn.Module, positions: int, width: int, depth: int, heads: int, classes: int, causal: bool
    ) -> None:
        super().__init__()
        self.embedding, self.causal = embedding, causal
        self.position_embedding = nn.Parameter(INITIAL_SCALE * torch.randn(positions, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)
        mask = torch.full((positions, positions), -torch.inf if causal else 0.0).triu(1)
        self.register_buffer("mask", mask, persistent=False)
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=INITIAL_SCALE)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.embedding(inputs) + self.position_embedding
        for block in self.blocks:
            x = block(x, self.mask)
        x = self.norm(x)
        logits: Tensor = self.head(x if self.causal else x.mean(1))
        return logits
