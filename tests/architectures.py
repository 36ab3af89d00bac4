"""Small models that others wrote, each with its input and the gauges that it has."""

from functools import partial

import peft
import timm
import torch
import transformers as hf
from torch import nn

_rng = torch.Generator().manual_seed(0)
IMAGES = torch.randn(8, 3, 32, 32, generator=_rng)
TOKENS = {"input_ids": torch.randint(3, 50, (4, 8), generator=_rng)}
FEATURES = torch.randn(8, 5, 16, generator=_rng)


def vit(name="vit_tiny_patch16_224", **options):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4}
    return timm.create_model(name, num_classes=10, **shape, **options), IMAGES


def conv_net(name, **options):
    return timm.create_model(name, num_classes=10, **options), IMAGES


def decoder(config, **options):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return hf.AutoModelForCausalLM.from_config(config(**shape, **tokens, **options)), TOKENS


def llama_like(config, **options):
    return decoder(config, intermediate_size=48, **{"num_key_value_heads": 2} | options)


def lora():
    adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(llama_like(hf.LlamaConfig)[0], adapters), TOKENS


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options)
    stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return nn.Sequential(stack, nn.Linear(16, 10)), FEATURES


def mlp(*activations):
    layers = [layer for kind in activations for layer in (nn.Linear(16, 16), kind())]
    return nn.Sequential(*layers, nn.Linear(16, 10)), FEATURES


KINDS = ("logit_shift", "rescale", "norm_scale", "rotation", "rope_rotation")

# The count of each of KINDS, worked out from the architecture. Transformers have two blocks.
ARCHITECTURES = {
    "timm ViT: fused QKV, GELU": (vit, (1, 0, 5, 4, 0)),
    "timm ViT: QK-norm, ReLU": (partial(vit, qk_norm=True, act_layer=nn.ReLU), (1, 2, 5, 2, 0)),
    "timm EVA-02: split biases, 2D RoPE": (partial(vit, "eva02_tiny_patch14_224"), (1, 2, 5, 2, 2)),
    "timm Swin: patch merging": (
        partial(
            conv_net,
            "swin_tiny_patch4_window7_224",
            img_size=32,
            embed_dim=16,
            depths=(1, 1),
            num_heads=(2, 4),
            window_size=4,
        ),
        (1, 0, 6, 4, 0),
    ),
    # The stem's three norms less the one that feeds a shortcut; then 1, 1, 2 and 1 by block.
    "timm ResNet": (partial(conv_net, "test_resnet"), (1, 0, 7, 0, 0)),
    # A norm in each of four blocks, three before downsampling, and the head's.
    "timm ConvNeXt": (
        partial(conv_net, "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 12, 16, 20)),
        (1, 0, 8, 0, 0),
    ),
    "Llama: grouped queries": (partial(llama_like, hf.LlamaConfig), (1, 2, 5, 2, 2)),
    "Qwen2: biases, tied head": (
        partial(llama_like, hf.Qwen2Config, tie_word_embeddings=True),
        (0, 2, 4, 2, 2),
    ),
    "Qwen3: QK-norm": (partial(llama_like, hf.Qwen3Config, head_dim=16), (1, 2, 5, 2, 0)),
    "Gemma: 1 + gain, one key head": (
        partial(llama_like, hf.GemmaConfig, num_key_value_heads=1, head_dim=8),
        (0, 2, 4, 2, 2),
    ),
    "Phi-3: fused QKV and gate": (partial(llama_like, hf.Phi3Config), (1, 2, 5, 2, 2)),
    "Cohere: interleaved slow RoPE": (partial(llama_like, hf.CohereConfig), (0, 2, 2, 2, 2)),
    "GPT-NeoX: QKV by head, partial RoPE": (
        partial(decoder, hf.GPTNeoXConfig, intermediate_size=48, rotary_pct=0.5),
        (1, 0, 5, 4, 2),
    ),
    "GPT-J: interleaved partial RoPE": (
        partial(decoder, hf.GPTJConfig, rotary_dim=4),
        (1, 0, 3, 4, 2),
    ),
    "GPT-2: transposed weights": (partial(decoder, hf.GPT2Config), (0, 0, 4, 4, 0)),
    "LoRA on a frozen Llama": (lora, (0, 0, 0, 4, 0)),
    "torch encoder: pre-norm": (partial(encoder, norm_first=True), (1, 2, 4, 4, 0)),
    # Only the last norm feeds nothing but a linear layer.
    "torch encoder: post-norm, GELU": (partial(encoder, activation="gelu"), (1, 0, 1, 4, 0)),
    "torch ReLU chain": (partial(mlp, *[nn.ReLU] * 4), (1, 4, 0, 0, 0)),
    "torch mixed chain": (partial(mlp, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.ReLU), (1, 2, 0, 0, 0)),
}
