"""Image augmentation as a function of given random numbers, so that it follows from the step."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
import torchvision.transforms.v2.functional as F
from torch import Tensor
from torchvision.transforms import InterpolationMode

CENTRE = 0.875  # of the shorter side, for evaluation
_GREY = 128
Pair = tuple[float, float]


def centre_crop(image: Tensor, size: int) -> Tensor:
    side = max(1, round(CENTRE * min(image.shape[1:])))
    return F.resize(F.center_crop(image, [side, side]), [size, size])


def timm_crop(size: int, resizing: Mapping[str, Any]) -> Callable[[Tensor], Tensor]:
    """timm's own evaluation transform, on uint8 [3, height, width] and without normalising."""
    from timm.data import create_transform

    transform: Any = create_transform(size, normalize=False, **resizing)
    return lambda image: transform(F.to_pil_image(image))


def random_crop(
    image: Tensor,
    size: int,
    min_area: float,
    noise: Sequence[float],
    interpolation: str = "bilinear",
) -> Tensor:
    """A random resized crop and a flip of [3, height, width], from five uniform numbers."""
    height, width = image.shape[1:]
    area = height * width * (min_area + (1 - min_area) * noise[0])
    aspect = (4 / 3) ** (2 * noise[1] - 1)
    h = max(1, min(height, round(math.sqrt(area / aspect))))
    w = max(1, min(width, round(math.sqrt(area * aspect))))
    top, left = int(noise[2] * (height - h + 1)), int(noise[3] * (width - w + 1))
    image = F.resized_crop(image, top, left, h, w, [size, size], InterpolationMode(interpolation))
    return image.flip(2) if noise[4] < 0.5 else image


def _affine(x: Tensor, angle: float = 0, shift: Pair = (0, 0), shear: Pair = (0, 0)) -> Tensor:
    """A nearest-neighbour map only moves pixels, so it is found once and applied as a look-up."""
    sources, inside = _sources(x.shape[-1], x.device, angle, shift, shear)
    moved = x.flatten(2).gather(2, sources.expand(*x.shape[:2], -1))
    return moved.sub_(_GREY).mul_(inside).add_(_GREY).view_as(x)  # uint8 wraps round and back


@lru_cache(maxsize=32)
def _sources(
    size: int, device: torch.device, angle: float, shift: Pair, shear: Pair
) -> tuple[Tensor, Tensor]:
    """For each pixel of the result, the number of its source, and whether it has one."""
    pixels = [float(int(share * 150 / 331 * size)) for share in shift]
    degrees = [math.degrees(math.atan(0.3 * amount)) for amount in shear]
    numbers = torch.arange(1.0, size**2 + 1, dtype=torch.float32).view(1, size, size)
    centre = [0.0, 0.0] if any(shear) else None
    moved = F.affine(numbers, -30.0 * angle, pixels, 1.0, degrees, center=centre).flatten()
    return (moved.long() - 1).clamp_min(0).to(device), (moved > 0).byte().to(device)


def _sharpen(x: Tensor, factor: float) -> Tensor:
    """Away from a 3 x 3 blur whose centre counts five times. Shifted sums beat a convolution."""
    wide, result = x.short(), x.clone()
    rows = wide[..., :-2] + wide[..., 1:-1] + wide[..., 2:]
    box, inner = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:], wide[..., 1:-1, 1:-1]
    blurred = box.add_(inner, alpha=4).float().div_(13).round_()
    result[..., 1:-1, 1:-1] = blurred.lerp_(inner.float(), factor).clamp_(0, 255)
    return result


def _solarize(x: Tensor, threshold: float) -> Tensor:
    """`255 - x` from `threshold` up, by flipping bits: `torch.where` is ten times slower."""
    return x ^ (x >= math.ceil(threshold)).byte().neg_()


# RandAugment's operations at torchvision's strengths, for a signed magnitude m from -1 to 1.
OPERATIONS: tuple[Callable[[Tensor, float], Tensor], ...] = (
    lambda x, m: x,
    lambda x, m: _affine(x, shear=(m, 0)),
    lambda x, m: _affine(x, shear=(0, m)),
    lambda x, m: _affine(x, shift=(m, 0)),
    lambda x, m: _affine(x, shift=(0, m)),
    lambda x, m: _affine(x, angle=m),
    lambda x, m: F.adjust_brightness(x, 1 + 0.9 * m),
    lambda x, m: F.adjust_saturation(x, 1 + 0.9 * m),
    lambda x, m: F.adjust_contrast(x, 1 + 0.9 * m),
    lambda x, m: _sharpen(x, 1 + 0.9 * m),
    lambda x, m: F.posterize(x, 8 - round(4 * abs(m))),
    lambda x, m: _solarize(x, 255 * (1 - abs(m))),
    lambda x, m: F.autocontrast(x),
    lambda x, m: F.equalize(x),
)


def rand_augment(images: Tensor, magnitude: float, noise: Tensor) -> Tensor:
    """RandAugment on a uint8 batch, wherever it is: images that drew alike are done together.

    Args:
        images: [batch, 3, height, width].
        magnitude: From 0 to 30.
        noise: Uniform numbers on the CPU, [batch, operations in a row].
    """
    for draws in (noise * 2 * len(OPERATIONS)).long().T:
        draws, order = draws.sort(stable=True)
        kinds, counts = (part.tolist() for part in draws.unique_consecutive(return_counts=True))
        there, back = torch.stack([order, order.argsort()]).to(images.device, non_blocking=True)
        images = images.index_select(0, there)
        for draw, group in zip(kinds, images.split(counts), strict=True):
            group.copy_(OPERATIONS[draw // 2](group, (draw % 2 * 2 - 1) * magnitude / 30))
        images = images.index_select(0, back)
    return images
