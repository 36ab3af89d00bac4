"""Folders in the formats of transformers and timm, which stand in for pretrained models."""

import torch

TEXT = "".join(f"{n} times 7 is {7 * n}.\n" for n in range(60))
SHAPES = {
    "llama": {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    "gpt2": {"n_embd": 16, "n_head": 4},
}


def trained_tokenizer(kind="byte-level", text=TEXT, size=300):
    """A BPE like GPT-2's, or like Llama 2's, which splits no words and marks a text's start."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend, alphabet = Tokenizer(models.BPE()), []
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=["<end>"], show_progress=False
    )
    backend.train_from_iterator(text.splitlines(keepends=True), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


@torch.random.fork_rng()
def tiny_language_model(folder, model_type="llama", dtype=torch.float32):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(7)
    tokenizer = trained_tokenizer()
    config = AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer) + 4,  # padded, as many are
        max_position_embeddings=32,
        num_hidden_layers=2,
        initializer_range=0.3,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
        **SHAPES[model_type],
    )
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


@torch.random.fork_rng()
def tiny_image_model(folder, classes=11):
    import timm

    torch.manual_seed(7)
    shape = {"img_size": 24, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=classes, **shape)
    preprocessing = {"crop_pct": 0.6, "interpolation": "bicubic", "mean": (0.2, 0.4, 0.6)}
    timm.models.save_for_hf(
        model,
        folder,
        safe_serialization=True,
        data_config=preprocessing | {"input_size": (3, 24, 24)},
    )
    return model.eval()
