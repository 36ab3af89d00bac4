"""Pretrained models from YAML, and what a run's model is then used for."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from runs import files, fit, refusal, small, weights
from safetensors.torch import load_file, save_file
from tiny_models import tiny_image_model, tiny_language_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from gaugelab.cli import load_run
from gaugelab.cli.main import main
from gaugelab.datamodules import DataError, ImageFolders

OFF = ["--fisher=null", "--drift=null"]
WITHOUT_GAUGELAB = """
import sys, torch
sys.modules["gaugelab"] = sys.modules["peft"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
tokens = AutoTokenizer.from_pretrained("out")("12 times 7 is", return_tensors="pt").input_ids
torch.save((tokens, AutoModelForCausalLM.from_pretrained("out")(tokens).logits), "logits.pt")
"""


def printed(capsys, *args):
    capsys.readouterr()
    main(args)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("model_type", "rank"),
    [
        ("gpt2", 2),
        ("llama", None),
        ("gpt2", None),
        ("llama", 2),
    ],
)
@pytest.mark.slow
def test_it_starts_as_the_named_model_and_its_export_needs_no_gaugelab(model_type, rank, recwarn):
    tiny_language_model("tiny-lm", model_type, torch.bfloat16)
    original = AutoModelForCausalLM.from_pretrained("tiny-lm", dtype=torch.float32)
    lora = f"--model.lora_rank={json.dumps(rank)}"
    found = fit("hf-lm", lora, "--model.optimizer.lr=0.03", "--snapshots.every=9", steps=9)
    assert not [str(warning.message) for warning in recwarn]
    assert found["fisher/lambda_max"] > 0
    assert found["gauge/rotation/drift"] < 1e-2
    shutil.rmtree("tiny-lm")  # the run stands alone
    Path("text.txt").unlink()

    main(["export", "--run_dir=run", "--out=out"])
    subprocess.run([sys.executable, "-c", WITHOUT_GAUGELAB], check=True)
    tokens, logits = torch.load("logits.pt")
    first, last = load_run("run", step=0).model, load_run("run").model
    torch.testing.assert_close(first(tokens), original(tokens).logits)
    torch.testing.assert_close(logits, last(tokens), rtol=0, atol=1e-4)
    assert (logits - first(tokens)).abs().max() > 0.1
    before = first.state_dict()
    moved = [name for name, x in last.state_dict().items() if not torch.equal(x, before[name])]
    assert all("lora_" in name for name in moved) == bool(rank)


@pytest.mark.slow
def test_it_trains_with_dropout_and_branches_and_resumes_exactly():
    tiny_language_model("tiny-lm", "gpt2")
    options = [*OFF, "--model.lora_rank=2", "--model.optimizer.lr=0.03", "--model.schedule=null"]
    whole = fit("hf-lm", *options)
    still = "--model.options={resid_pdrop: 0.0, embd_pdrop: 0.0, attn_pdrop: 0.0}"
    assert fit("hf-lm", *options, still, run_dir="still")["train/loss"] != whole["train/loss"]
    main(["fit", "--branch_from=run", "--branch_step=2", "--run_dir=branch"])
    fit("hf-lm", *options, run_dir="resumed", steps=3)
    shutil.rmtree("tiny-lm")
    main(["fit", "--run_dir=resumed", "--trainer.max_steps=6"])
    for name in ("branch", "resumed"):
        torch.testing.assert_close(weights(name), weights("run"), rtol=0, atol=0)


def test_from_its_config_it_has_other_weights_and_the_same_tokenizer():
    original = tiny_language_model("tiny-lm")
    fit("hf-lm", *OFF, "--model.pretrained=false", "--model.optimizer.lr=0", steps=1)
    run = load_run("run")
    assert not torch.allclose(run.network.lm_head.weight, original.lm_head.weight, atol=0.1)
    assert run.task.encode("5 times") == AutoTokenizer.from_pretrained("tiny-lm").encode("5 times")


def test_mistakes_are_named_and_nothing_is_written():
    args = {config: small(config, "--run_dir=run") for config in ("hf-lm", "timm-finetune")}
    shutil.copytree("tiny-lm", "partial")
    kept = {k: v for k, v in load_file("tiny-lm/model.safetensors").items() if "up_proj" not in k}
    save_file(kept, "partial/model.safetensors")
    shutil.copytree("tiny-lm", "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    Path("bert").mkdir()
    Path("bert/config.json").write_text('{"model_type": "bert"}')
    before = files(".")
    for config, options, cause in [
        ("hf-lm", "--model.name=nobody/nothing", "Cannot load 'nobody/nothing'"),
        ("hf-lm", "--model.name=./absent", "Cannot load './absent'"),
        ("hf-lm", "--model.name=partial", "lack model.layers.0.mlp.up_proj"),
        ("hf-lm", "--model.name=mute", "tokenizer"),
        ("hf-lm", "--model.name=bert", "is an encoder"),
        ("hf-lm", "--data.context=33", "at most 32 tokens"),
        ("hf-lm", "--data.vocab_size=999", "has 999 tokens"),
        ("hf-lm", "--model.lora_rank=0", "lora_rank must be positive"),
        ("hf-lm", "--model.lora_rank=1 --model.lora_targets=[q_proj,k]", "no layer 'k'"),
        ("hf-lm", "--data.path=absent.txt", "Cannot read absent.txt"),
        ("timm-finetune", "--model.name=resnet19", "no model 'resnet19'"),
        ("timm-finetune", "--model.name=resnet18.nothing", "cannot find 'resnet18.nothing'"),
        ("timm-finetune", "--model.name=local-dir:absent", "cannot find"),
        ("timm-finetune", "--model.name=resnet10t.c3_in1k", "Cannot load the pretrained weights"),
    ]:
        assert cause in refusal([*args[config], *options.split()])
        assert files(".") == before


def test_generate_is_transformers_own_when_greedy_and_follows_its_seed(capsys):
    fit("hf-lm", *OFF, "--model.lora_rank=2", "--model.optimizer.lr=0.03")
    main(["export", "--run_dir=run", "--out=out"])
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out"), load_run("run").task
    generate = ["generate", "--run_dir=run", "--prompt", "5 times"]
    tokens = tokenizer.encode("5 times")
    for _ in range(8):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    trained, prompt = load_run("run").model, tokens[:-8]
    assert trained.generate(prompt, 8, 0) == trained.generate(prompt, 8, 5.0, top_k=1) == tokens
    assert trained.generate(prompt, 40, 0)[: len(tokens)] == tokens  # past its 32 positions
    texts = [printed(capsys, *generate, "--max_tokens=9", f"--seed={seed}") for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]
    assert texts[0].startswith("5 times")


def test_generate_with_our_transformer_on_bytes(capsys):
    fit("lm-quick", *OFF, "--data.batch_size=32", "--trainer.val_check_interval=99", steps=50)
    generate = ["generate", "--run_dir=run", "--prompt"]
    assert printed(capsys, *generate, "41 ti", "--temperature=0", "--max_tokens=9") == (
        "41 times 7 is \n"
    )
    noise = printed(capsys, *generate, "é", "--temperature=1000", "--max_tokens=600")
    assert noise.startswith("é")
    assert "\x1b" not in noise
    assert "at least one token" in refusal([*generate, ""])
    assert "temperature" in refusal([*generate, "a", "--temperature=-1"])
    assert "reads no files" in refusal(["predict", "--run_dir=run", "--inputs=text.txt"])


def test_our_transformer_takes_a_tokenizer_and_keeps_it(capsys):
    tiny_language_model("tiny-lm")
    fit("lm-quick", *OFF, "--data.tokenizer=tiny-lm")
    size = len(AutoTokenizer.from_pretrained("tiny-lm"))
    shutil.rmtree("tiny-lm")
    assert load_run("run").network.vocab_size == size
    assert printed(capsys, "generate", "--run_dir=run", "--prompt=5 times").startswith("5 times")


def test_our_networks_export_to_safetensors_and_start_from_them():
    fit("clock", *OFF, "--spectrum=null", "--snapshots.every=3")
    main(["export", "--run_dir=run", "--out=out", "--step=3"])
    expected = load_run("run", step=3).network.state_dict()
    torch.testing.assert_close(load_file("out/model.safetensors"), expected, rtol=0, atol=0)
    fit("clock", *OFF, "--spectrum=null", "--weights_from=out", run_dir="next", steps=1)
    torch.testing.assert_close(load_run("next", step=0).network.state_dict(), expected)
    before = files(".")
    assert "not an empty folder" in refusal(["export", "--run_dir=run", "--out=out"])
    assert "no weights from step 99" in refusal(["export", "--run_dir=run", "--out=x", "--step=99"])
    assert "not of a language model" in refusal(["generate", "--run_dir=run", "--prompt=a"])
    assert files(".") == before


@pytest.mark.parametrize("classes", [11, 7])
def test_a_timm_model_keeps_its_body_and_its_preprocessing_through_predict_and_export(
    classes, capsys
):
    original = tiny_image_model("tiny-timm", classes).state_dict()
    args = small("timm-finetune", *OFF, "--snapshots.every=6", "--data.root=photos")
    Path("images/train").rename("photos")
    first = min(Path("photos").iterdir())
    first.rename("photos/=cat #1")
    main([*args, "--run_dir=run", "--model.optimizer.lr=0.03"])
    begun = load_run("run", step=0).network.state_dict()
    differ = [name for name in begun if not torch.equal(begun[name], original[name])]
    assert differ == ["head.weight", "head.bias"][: len(differ)] != []

    Path("photos").rename("moved")
    lone = next(Path("images/val").rglob("*.JPEG"))
    out = printed(capsys, "predict", "--run_dir=run", "--inputs", str(lone), "moved", "--top_k=7")
    assert len(out.splitlines()) == 1 + 14 + 1
    with Path("run/predictions.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["file"] == str(lone)]
    assert "'=cat #1" in [row["class"] for row in rows]

    main(["export", "--run_dir=run", "--out=out"])
    model = timm.create_model("local-dir:out", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    assert (config["crop_pct"], config["interpolation"]) == (0.6, "bicubic")
    expected = model(timm.data.create_transform(**config)(Image.open(lone))[None])[0].softmax(0)
    found = {row["class"].lstrip("'"): float(row["probability"]) for row in rows}
    names = model.pretrained_cfg["label_names"]
    assert found == pytest.approx(dict(zip(names, expected.tolist(), strict=True)), abs=1e-5)
    assert "no file or folder x" in refusal(["predict", "--run_dir=run", "--inputs", "x"])


@pytest.mark.slow
def test_a_timm_model_from_scratch_exports_with_its_options():
    fit("vit-quick", *OFF, steps=2)
    main(["export", "--run_dir=run", "--out=out"])
    run, model = load_run("run"), timm.create_model("local-dir:out", pretrained=True).eval()
    images = run.data.split("val")[0]
    torch.testing.assert_close(model((images / 255 - 0.5) / 0.5), run.model(images))


def test_a_flat_folder_is_split_by_its_seed_within_each_class():
    for label, name in enumerate(("car", "train")):
        Path("flat", name).mkdir(parents=True)
        for index in range(10 + 10 * label):
            Image.new("RGB", (8, 8), (index, label, 0)).save(f"flat/{name}/{index}.png")

    def members(split, **options):
        images, labels = ImageFolders("flat", "all", 8, **options).split(split)
        assert images[:, 1, 0, 0].tolist() == labels.tolist()
        return {tuple(pixel) for pixel in images[:, :2, 0, 0].tolist()}

    train, val = members("train"), members("val")
    assert (len(train | val), sorted(label for _, label in val)) == (30, [0, 0, 1, 1, 1, 1])
    assert not train & val
    torch.manual_seed(1)
    assert members("val") == val != members("val", split_seed=1)
    halves = [members(split, test_fraction=0.5) for split in ("val", "test")]
    assert (halves[0] | halves[1], len(halves[0])) == (val, 3)
    shutil.copytree("flat", "tree/train")
    Path("tree/val").mkdir()
    with pytest.raises(DataError, match="Give tree as root"):
        ImageFolders("tree/train", "all").prepare_data()
    Path("flat/car").rename("flat/Valid")  # these are splits, misspelt
    with pytest.raises(DataError, match=r"classes=all|train/ and val/"):
        ImageFolders("flat", "all").prepare_data()
