"""Any timm model, trained from scratch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import GaugedModule, Scores
from .errors import ModelError


class ImageClassifier(GaugedModule):
    """Classifies uint8 images, with mixup or CutMix and label smoothing in training.

    Evaluation has neither, and logs `accuracy` (top-1) and `top5_accuracy`.

    Args:
        num_classes: The command takes this and the next from the data.
        image_size: Side of an image.
        name: A timm architecture.
        options: Keywords for `timm.create_model`. A transformer is also told the image size.
        mixup: The alpha of mixup; 0 turns it off.
        cutmix: The alpha of CutMix. If both are on, each batch gets one or the other.
        label_smoothing: The share of each target that is spread over all classes.
        **training: The optimizer and its gauges; see `GaugedModule`.
    """

    headlines = (*GaugedModule.headlines, ("top-5", "accuracy {val/top5_accuracy:.2%}"))
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        num_classes: int,
        image_size: int,
        name: str = "vit_small_patch16_224",
        options: dict[str, Any] | None = None,
        mixup: float = 0.8,
        cutmix: float = 1.0,
        label_smoothing: float = 0.1,
        **training: Any,
    ) -> None:
        import timm  # with torchvision, two seconds that other models need not pay
        from torchvision.transforms import v2

        super().__init__(**training)
        if not timm.is_model(name):
            raise ModelError(f"timm has no model {name!r}; `timm.list_models()` names them.")
        if not (mixup >= 0 and cutmix >= 0 and 0 <= label_smoothing < 1):
            raise ModelError("mixup and cutmix must not be negative, and label_smoothing below 1.")
        defaults = timm.get_pretrained_cfg(name)
        sized: dict[str, Any] = {}
        if defaults and defaults.fixed_input_size:
            sized["img_size"] = image_size
        try:
            self.network = timm.create_model(
                name, num_classes=num_classes, **sized | (options or {})
            )
        except (TypeError, AssertionError) as error:
            raise ModelError(f"{name} does not take the options {options}: {error}") from error
        for statistic in ("mean", "std"):
            values = 255 * torch.tensor(self.network.pretrained_cfg[statistic])
            self.register_buffer(statistic, values[:, None, None], persistent=False)
        mixers = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
        self._mixers = [
            kind(alpha=alpha, num_classes=num_classes) for kind, alpha in mixers if alpha
        ]
        self._image_size, self._smoothing = image_size, label_smoothing

    def forward(self, *inputs: Tensor) -> Tensor:
        """Logits of images whose values run from 0 to 255."""
        return self.network((inputs[0] - self.mean) / self.std)

    def example_input(self) -> Tensor:
        side = self._image_size
        return torch.arange(6.0 * side**2, device=self.device).square().sin().view(2, 3, side, side)

    def train_score(self, batch: Any) -> Scores:
        images, labels = batch
        targets = labels
        if self._mixers:
            mixer = self._mixers[int(torch.randint(len(self._mixers), ()))]
            images, targets = mixer(images.to(self.mean.dtype), labels)
        logits = self.widen(self(images))
        loss = F.cross_entropy(logits, targets, reduction="none", label_smoothing=self._smoothing)
        likeliest = targets.argmax(1) if self._mixers else labels
        return {"loss": loss, "accuracy": logits.argmax(1) == likeliest}

    def score(self, batch: Any) -> Scores:
        logits, labels = self(batch[0]), batch[1]
        top = logits.topk(min(5, logits.shape[1])).indices
        return self.classify(logits, labels) | {"top5_accuracy": (top == labels[:, None]).any(1)}

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        return {"targets": batch[1], "predictions": self(batch[0]).argmax(1)}
