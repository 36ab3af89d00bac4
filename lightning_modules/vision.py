"""Any timm model, from scratch or pretrained."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import GaugedModule, Scores
from .errors import ModelError, first_line

_RESIZING = ("crop_pct", "crop_mode", "interpolation")


class ImageClassifier(GaugedModule):
    """Classifies uint8 images, with mixup or CutMix and label smoothing in training.

    Evaluation has neither, and logs `accuracy` (top-1) and `top5_accuracy`.

    Args:
        num_classes: The command takes this and the next from the data.
        image_size: Side of an image.
        name: A timm model: an architecture, perhaps with a tag, or `hf-hub:` or `local-dir:`.
        options: Keywords for `timm.create_model`. A transformer is also told the image size.
        mixup: The alpha of mixup; 0 turns it off.
        cutmix: The alpha of CutMix. If both are on, each batch gets one or the other.
        label_smoothing: The share of each target that is spread over all classes.
        pretrained: Start from its weights, with a new head, and give the data its preprocessing.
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
        pretrained: bool = False,
        **training: Any,
    ) -> None:
        import timm  # with torchvision, two seconds that other models need not pay
        from torchvision.transforms import v2

        super().__init__(**training)
        if not (mixup >= 0 and cutmix >= 0 and 0 <= label_smoothing < 1):
            raise ModelError("mixup and cutmix must not be negative, and label_smoothing below 1.")
        sized = {"img_size": image_size} if _defaults(name).get("fixed_input_size") else {}
        arguments: dict[str, Any] = sized | {"pretrained": pretrained} | (options or {})
        try:
            self.network = timm.create_model(name, num_classes=num_classes, **arguments)
        except (TypeError, AssertionError) as error:
            raise ModelError(f"{name} does not take the options {options}: {error}") from error
        except Exception as error:  # the hub's client has classes of its own
            if not arguments["pretrained"]:
                raise
            message = f"Cannot load the pretrained weights of {name}: {first_line(error)}"
            raise ModelError(message) from error
        if pretrained and self.network.pretrained_cfg.get("num_classes") == num_classes:
            self.network.get_classifier().apply(_reset)  # timm would take them for the same classes
        for statistic in ("mean", "std"):
            values = 255 * torch.tensor(self.network.pretrained_cfg[statistic])
            self.register_buffer(statistic, values[:, None, None], persistent=False)
        mixers = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
        self._mixers = [
            kind(alpha=alpha, num_classes=num_classes) for kind, alpha in mixers if alpha
        ]
        self._image_size, self._smoothing = image_size, label_smoothing

    @classmethod
    def data_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The model's own image size, and if it is pretrained, how its images were resized."""
        defaults = _defaults(arguments["name"]) if "name" in arguments else {}
        found = {"image_size": defaults["input_size"][-1]} if "input_size" in defaults else {}
        if arguments.get("pretrained"):
            found["resizing"] = {name: defaults[name] for name in _RESIZING if name in defaults}
        return found

    @classmethod
    def reopening_arguments(cls, arguments: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """Those that skip the download, since a checkpoint's weights will replace it."""
        options = arguments.get("options") or {}
        downloads = arguments.get("pretrained") or options.get("pretrained")
        return {"options": options | {"pretrained": False}} if downloads else {}

    def export(self, folder: Path, data: Any) -> str:
        """For `timm.create_model`, with the classes' names and the run's preprocessing."""
        from timm.models import save_for_hf

        evaluation = {"input_size": (3, self._image_size, self._image_size)}
        save_for_hf(
            self.network,
            str(folder),
            model_config={"label_names": getattr(data, "classes", None)},
            safe_serialization=True,
            data_config=evaluation | getattr(data, "resizing", {}),
        )
        return "timm.create_model('local-dir:' + {folder!r}, pretrained=True)"

    def forward(self, *inputs: Tensor) -> Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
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
        logits = self.upcast_logits(self(images))
        loss = F.cross_entropy(logits, targets, reduction="none", label_smoothing=self._smoothing)
        likeliest = targets.argmax(1) if self._mixers else labels
        return {"loss": loss, "accuracy": logits.argmax(1) == likeliest}

    def score(self, batch: Any) -> Scores:
        logits, labels = self(batch[0]), batch[1]
        top = logits.topk(min(5, logits.shape[1])).indices
        return self.classify(logits, labels) | {"top5_accuracy": (top == labels[:, None]).any(1)}

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        return {"targets": batch[1], "predictions": self(batch[0]).argmax(1)}


def _defaults(name: str) -> dict[str, Any]:
    """The model's `pretrained_cfg`: its input size, its statistics and its resizing."""
    import timm

    source, path = timm.models.parse_model_name(name)
    try:
        if source == "local-dir":
            return json.loads(Path(path, "config.json").read_bytes())["pretrained_cfg"]
        if source == "hf-hub":
            return timm.models.load_model_config_from_hf(path)[0]
        found = timm.get_pretrained_cfg(name)
    except Exception as error:  # the hub's client has classes of its own
        raise ModelError(f"timm cannot find {name!r}: {first_line(error)}") from error
    if not timm.is_model(name):
        raise ModelError(f"timm has no model {name!r}; `timm.list_models()` names them.")
    return found.to_dict() if found else {}


def _reset(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d):
        module.reset_parameters()
