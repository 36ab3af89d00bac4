"""A full-batch float32 training step mod 113, beside TransformerLens's HookedTransformer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import device, medians, show
from torch import Tensor, nn
from transformer_lens import HookedTransformer, HookedTransformerConfig

from gaugelab.datamodules import ModularTable
from gaugelab.lightning_modules.networks import Transformer, TransformerConfig
from gaugelab.optim import DDCAdam, find_gauges


def hooked_copy(ours: Transformer) -> HookedTransformer:
    """The same shape and the same weights, with the biases frozen at zero."""
    shape = {"n_layers": 1, "d_model": 128, "n_heads": 4, "d_head": 32, "d_mlp": 512, "n_ctx": 3}
    sizes = {"d_vocab": ours.vocab_size, "d_vocab_out": ours.head.out_features}
    config = HookedTransformerConfig(
        **shape, **sizes, act_fn="relu", normalization_type=None, device="cpu"
    )
    hooked, block = HookedTransformer(config), ours.blocks[0]
    weights = {
        "embed.W_E": ours.embedding.weight,
        "pos_embed.W_pos": ours.position.weight,
        "blocks.0.attn.W_Q": block.attention.query.weight.view(4, 32, 128).mT,
        "blocks.0.attn.W_K": block.attention.key.weight.view(4, 32, 128).mT,
        "blocks.0.attn.W_V": block.attention.value.weight.view(4, 32, 128).mT,
        "blocks.0.attn.W_O": block.attention.output.weight.T.view(4, 32, 128),
        "blocks.0.mlp.W_in": block.mlp.up.weight.T,
        "blocks.0.mlp.W_out": block.mlp.down.weight.T,
        "unembed.W_U": ours.head.weight.T,
    }
    hooked.load_state_dict(weights, strict=False)
    for name, parameter in hooked.named_parameters():
        parameter.requires_grad_(name in weights)
    return hooked.to(device(), print_details=False)


def main() -> None:
    torch.set_flush_denormal(True)
    tokens, answers = (tensor.to(device()) for tensor in ModularTable(113).split("train"))

    def fresh(tuned: bool = True) -> Transformer:
        torch.manual_seed(0)
        return Transformer(114, 3, 113, TransformerConfig(tuned=tuned)).to(device())

    def adamw(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), weight_decay=1.0, fused=True)

    def stepper(
        forward: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer
    ) -> Callable[[], Tensor]:
        def step() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(forward(tokens), answers)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    hooked, plain, tuned, gauged = hooked_copy(fresh()), fresh(tuned=False), fresh(), fresh()
    gauges = find_gauges(gauged, tokens[:4], logits=True)
    steps = {
        "TransformerLens": stepper(lambda x: hooked(x)[:, -1], adamw(hooked)),
        "gaugelab, plain path, AdamW": stepper(plain, adamw(plain)),
        "gaugelab, AdamW": stepper(tuned, adamw(tuned)),
    }
    for _ in range(3):  # the same work gives the same losses
        theirs, *ours = (step() for step in steps.values())
        torch.testing.assert_close(ours, [theirs] * len(ours))
    steps["gaugelab, DDCAdam"] = stepper(gauged, DDCAdam(gauged.parameters(), gauges))
    show("Full-batch step, 3,763 pairs", medians(steps, calls=5), "TransformerLens")


if __name__ == "__main__":
    main()
