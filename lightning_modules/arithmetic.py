"""What BRo-JEPA shares with its supervised baseline: accuracy on seen and unseen steps."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .base import GaugedModule, Scores
from .networks.jepa import AdditivePredictor, Encoder, LatentModel, digit_encoder


class DigitArithmetic(GaugedModule):
    """Evaluates every image under every step.

    Args:
        seen: The steps of training. The command takes this and the next from the data.
        unseen: The steps that are evaluated zero-shot.
        **training: The optimizer and its gauges; see `GaugedModule`.
    """

    headlines = (*GaugedModule.headlines, ("zero-shot", "accuracy {val/zero_shot_accuracy:.2%}"))
    network: LatentModel

    def __init__(self, seen: Sequence[int], unseen: Sequence[int], **training: Any) -> None:
        super().__init__(**training)
        self.seen, self.unseen = list(seen), list(unseen)

    @abstractmethod
    def read(self, predictions: Tensor, answers: Tensor) -> Scores:
        """The `loss` and `accuracy` of the network's outputs."""

    @abstractmethod
    def digits(self, predictions: Tensor) -> Tensor:
        """The digit that each of the network's outputs stands for."""

    def example_input(self) -> tuple[Tensor, Tensor]:
        pixels = torch.arange(2 * 28 * 28.0, device=self.device).square().sin()
        return pixels.view(2, 1, 28, 28), torch.tensor([1, -1], device=self.device)

    def score(self, batch: Any) -> Scores:
        (images, _), digits = batch
        return self.score_latents(self.network.encode(images), digits)

    def score_latents(self, latents: Tensor, digits: Tensor) -> Scores:
        by_step = {
            k: self.read(
                self.network.predict(latents, torch.full_like(digits, k)), (digits + k) % 10
            )
            for k in sorted(self.seen + self.unseen)
        }
        return {
            "loss": torch.cat([by_step[k]["loss"] for k in self.seen]),
            "accuracy": torch.cat([by_step[k]["accuracy"] for k in self.seen]),
            "zero_shot_accuracy": torch.cat([by_step[k]["accuracy"] for k in self.unseen]),
        } | {f"accuracy_by_step/{k:+d}": scores["accuracy"] for k, scores in by_step.items()}

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        (images, steps), digits = batch
        predictions = self.digits(self(images, steps))
        return {"steps": steps, "targets": (digits + steps) % 10, "predictions": predictions}


class SupervisedArithmetic(DigitArithmetic):
    """The baseline that classifies the answer from the image and the step.

    Args:
        encoder: The image encoder.
        mlp_width: Hidden units of the `mlp` encoder.
        **task: The steps and the optimizer; see `DigitArithmetic`.
    """

    def __init__(self, encoder: Encoder = "mlp", mlp_width: int = 256, **task: Any) -> None:
        super().__init__(**task)
        self.network = LatentModel(
            digit_encoder(encoder, mlp_width), AdditivePredictor(10), spherical=False
        )

    def train_score(self, batch: Any) -> Scores:
        (images, steps), digits, *_ = batch
        return self.read(self(images, steps), (digits + steps) % 10)

    def read(self, predictions: Tensor, answers: Tensor) -> Scores:
        return self.classify(predictions, answers)

    def digits(self, predictions: Tensor) -> Tensor:
        return predictions.argmax(1)
