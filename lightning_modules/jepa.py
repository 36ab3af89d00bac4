"""BRo-JEPA (arXiv 2606.01372): predict the latent of (x + k) mod 10 by rotating that of x."""

import copy
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .arithmetic import DigitArithmetic
from .base import Scores
from .errors import ModelError
from .networks.jepa import (
    LATENT,
    AdditivePredictor,
    Angles,
    BlockRotation,
    Encoder,
    LatentModel,
    digit_encoder,
)

PROTOTYPE_MEMORY = 0.95  # of the running class means, for each training batch


class Jepa(DigitArithmetic):
    """An encoder and a predictor, trained against a moving average of the encoder with VICReg.

    Digits are read by the nearest class mean. The means are running averages of the training
    targets' latents, so evaluation takes nothing from the data that it scores.

    Args:
        encoder: The image encoder.
        mlp_width: Hidden units of the `mlp` encoder.
        predictor: Block rotations at one frequency or at five, or the additive baseline.
        angles: `fixed`; `learned` from 0.01 radians off those; or learned from a `random` start.
        ema: How much of the target encoder each step keeps.
        prediction_weight: Of the mean squared error.
        variance_weight: Of the hinge on each latent coordinate's standard deviation.
        variance_floor: Where that hinge lies. On the unit sphere the most is 1 / 8.
        covariance_weight: Of the squared covariances between coordinates.
        consistency_weight: Of the squared distance between one jump of an unseen k and k single
            steps. Training then sees those k, so their accuracy is only weakly zero-shot.
        **task: The steps and the optimizer; see `DigitArithmetic`.
    """

    headlines = (*DigitArithmetic.headlines, ("rollout", "accuracy {val/rollout_accuracy:.2%}"))
    better: ClassVar = {"val/rollout_by_step/*": "higher"}
    likelihood = "gaussian"
    class_sums: Tensor

    def __init__(
        self,
        encoder: Encoder = "mlp",
        mlp_width: int = 256,
        predictor: Literal["sfr", "mfr", "additive"] = "mfr",
        angles: Angles = "fixed",
        ema: float = 0.99,
        prediction_weight: float = 25.0,
        variance_weight: float = 5.0,
        variance_floor: float = 0.1,
        covariance_weight: float = 0.04,
        consistency_weight: float = 0.0,
        **task: Any,
    ) -> None:
        super().__init__(**task)
        if not 0 <= ema < 1:
            raise ModelError(f"ema must be at least 0 and below 1, not {ema}.")
        if predictor != "additive":
            head = BlockRotation(1 if predictor == "sfr" else 5, angles)
        elif angles == "fixed":
            head = AdditivePredictor(LATENT)
        else:
            raise ModelError(f"The additive predictor has no angles, but angles is {angles!r}.")
        self.network = LatentModel(digit_encoder(encoder, mlp_width), head, spherical=True)
        self.target = copy.deepcopy(self.network.encoder).requires_grad_(False)
        self.register_buffer("class_sums", torch.zeros(10, LATENT))
        self._ema, self._floor, self._consistency = ema, variance_floor, consistency_weight
        self._weights = prediction_weight, variance_weight, covariance_weight

    def prototypes(self) -> Tensor:
        """Each digit's mean latent, at unit length, [10, 64]."""
        return F.normalize(self.class_sums, dim=1)

    def angles(self) -> Tensor | None:
        """Each plane's turn for a step of 1, if the predictor is a rotation."""
        return getattr(self.network.predictor, "angles", None)

    def train_score(self, batch: Any) -> Scores:
        (images, steps), digits, target_images, unseen = batch
        answers, latents = (digits + steps) % 10, self.network.encode(images)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            targets = F.normalize(self.target.eval()(target_images), dim=1)
            sums = self._total(torch.zeros_like(self.class_sums).index_add_(0, answers, targets))
            self.class_sums.lerp_(sums, 1 - PROTOTYPE_MEMORY)

        predictions = self.network.predict(latents, steps)
        prediction, variance, covariance = self._weights
        spread, redundancy = self._vicreg(latents)
        loss = prediction * (predictions - targets).square().mean(1)
        loss = loss + variance * spread + covariance * redundancy
        if self._consistency:
            with torch.no_grad():
                walked = self.network.roll_out(latents, unseen, max(map(abs, self.unseen)))
            jumped = self.network.predict(latents.detach(), unseen)  # it trains the predictor alone
            loss = loss + self._consistency * (jumped - walked).square().sum(1)
        return {"loss": loss, "accuracy": self.digits(predictions.detach()) == answers}

    def score_latents(self, latents: Tensor, digits: Tensor) -> Scores:
        rolled = {
            k: self.digits(self.network.roll_out(latents, torch.full_like(digits, k), abs(k)))
            == (digits + k) % 10
            for k in self.unseen
        }
        return (
            super().score_latents(latents, digits)
            | {"rollout_accuracy": torch.cat(list(rolled.values()))}
            | {f"rollout_by_step/{k:+d}": correct for k, correct in rolled.items()}
        )

    def read(self, predictions: Tensor, answers: Tensor) -> Scores:
        """Without target images, the loss is the prediction term against the class mean."""
        error = (predictions - self.prototypes()[answers]).square().mean(1)
        return {"loss": self._weights[0] * error, "accuracy": self.digits(predictions) == answers}

    def digits(self, predictions: Tensor) -> Tensor:
        return (predictions @ self.prototypes().T).argmax(1)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.class_sums.element_size() < 4:
            raise ModelError("A moving average stalls in 16 bits; use a mixed precision instead.")

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """The target follows once an optimizer step, BatchNorm's statistics included."""
        super().optimizer_step(*args, **kwargs)
        pairs = zip(
            self.target.state_dict().values(),
            self.network.encoder.state_dict().values(),
            strict=True,
        )
        for target, online in pairs:
            if target.is_floating_point():
                target.lerp_(online, 1 - self._ema)

    def _vicreg(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """The variance and covariance terms, over the batches of all ranks together."""
        with torch.autocast(self.device.type, enabled=False):
            padded = F.pad(latents.to(self.class_sums.dtype), (0, 1), value=1)
            moments = self._total(padded.T @ padded)  # second moments, sums and the count at once
        sums, count = moments[-1, :-1], moments[-1, -1]
        covariance = (moments[:-1, :-1] - sums.outer(sums) / count) / (count - 1).clamp_min(1)
        variances = covariance.diagonal()
        spread = (self._floor - (variances + 1e-4).sqrt()).relu().mean()
        return spread, (covariance.square().sum() - variances.square().sum()) / LATENT

    def _total(self, local: Tensor) -> Tensor:
        distributed = self._trainer is not None and self.trainer.world_size > 1
        return _SumOverRanks.apply(local) if distributed else local  # pyright: ignore[reportReturnType]


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on every rank's term, so the gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _SumOverRanks.apply(grads[0])
