"""Encoders of digits, and predictors that apply a step in their latent space."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ModelError

Encoder = Literal["mlp", "cnn", "resnet"]
Angles = Literal["fixed", "learned", "random"]
LATENT = 64
STEP_WIDTH = 32


def digit_encoder(kind: Encoder, mlp_width: int) -> nn.Module:
    """Images [batch, 1, 28, 28] to [batch, 64]."""
    if kind == "mlp":
        if mlp_width < 1:
            raise ModelError(f"mlp_width must be positive, not {mlp_width}.")
        return nn.Sequential(
            nn.Flatten(), nn.Linear(784, mlp_width), nn.ReLU(), nn.Linear(mlp_width, LATENT)
        )
    if kind == "cnn":
        layers = [
            *_convolution(1, 32, kernel=6, stride=2),
            *_convolution(32, 48, padding=0),
            nn.MaxPool2d(2),
            *_convolution(48, 96),
            *_convolution(96, 96, padding=0),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(96 * 2 * 2, LATENT),
        ]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]
    from torchvision.models import resnet18  # a second of import that other models need not pay

    resnet = resnet18(num_classes=LATENT)
    resnet.conv1, resnet.maxpool = nn.Conv2d(1, 64, 3, padding=1, bias=False), nn.Identity()  # pyright: ignore[reportAttributeAccessIssue]
    return resnet


def _convolution(
    before: int, after: int, kernel: int = 3, stride: int = 1, padding: int | None = None
) -> list[nn.Module]:
    padding = (kernel - 1) // 2 if padding is None else padding
    convolution = nn.Conv2d(before, after, kernel, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]


class BlockRotation(nn.Module):
    """Turns each plane of the latent by `step * angle`, so steps compose exactly.

    Args:
        frequencies: Plane i turns by `2 pi ((i mod frequencies) + 1) / 10`: 1 is SFR and 5 is MFR.
        angles: `fixed`; `learned` from 0.01 radians off those; or learned from a `random` start.
    """

    angles: Tensor

    def __init__(self, frequencies: int, angles: Angles) -> None:
        super().__init__()
        start = 2 * math.pi * (torch.arange(LATENT // 2) % frequencies + 1) / 10
        if angles == "fixed":
            self.register_buffer("angles", start)
        elif angles == "learned":
            self.angles = nn.Parameter(start + 0.01 * torch.randn_like(start))
        else:
            self.angles = nn.Parameter(math.pi * torch.rand_like(start))

    def forward(self, latents: Tensor, steps: Tensor) -> Tensor:
        turns = steps[:, None] * self.angles
        (x, y), cos, sin = latents.unflatten(1, (-1, 2)).unbind(2), turns.cos(), turns.sin()
        return torch.stack([x * cos - y * sin, x * sin + y * cos], 2).flatten(1)


class AdditivePredictor(nn.Module):
    """The baseline: an MLP that reads the latent beside `step * v`, for a learned vector v."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.direction = nn.Parameter(torch.randn(STEP_WIDTH) / STEP_WIDTH**0.5)
        self.layers = nn.Sequential(
            nn.Linear(LATENT + STEP_WIDTH, 256), nn.ReLU(), nn.Linear(256, outputs)
        )

    def forward(self, latents: Tensor, steps: Tensor) -> Tensor:
        return self.layers(torch.cat([latents, steps[:, None] * self.direction], 1))


class LatentModel(nn.Module):
    """An encoder and a predictor. With `spherical`, every latent has unit length."""

    def __init__(self, encoder: nn.Module, predictor: nn.Module, spherical: bool) -> None:
        super().__init__()
        self.encoder, self.predictor, self.spherical = encoder, predictor, spherical

    def forward(self, images: Tensor, steps: Tensor) -> Tensor:
        return self.predict(self.encode(images), steps)

    def encode(self, images: Tensor) -> Tensor:
        return self._finish(self.encoder(images))

    def predict(self, latents: Tensor, steps: Tensor) -> Tensor:
        return self._finish(self.predictor(latents, steps))

    def roll_out(self, latents: Tensor, steps: Tensor, longest: int) -> Tensor:
        """Reach each of `steps`, none beyond `longest`, by single steps."""
        for taken in range(longest):
            moved = self.predict(latents, steps.sign())
            latents = torch.where(steps.abs()[:, None] > taken, moved, latents)
        return latents

    def _finish(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1) if self.spherical else x
