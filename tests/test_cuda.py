"""The commands on a real GPU. Without one, `test_simulated_device` checks what it can."""

import json
import os
import socket
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from architectures import ARCHITECTURES, KINDS
from lightning.pytorch import Callback
from lightning.pytorch.utilities import move_data_to_device
from runs import CONFIGS, finish, fit, small, start, summary, weights

from gaugelab.callbacks import ScheduledCallback
from gaugelab.cli import load_run
from gaugelab.cli.main import main
from gaugelab.optim import find_gauges
from gaugelab.optim.linalg import eigh

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

CUDA = "--trainer.accelerator=cuda"
QUIET = ["--trainer.log_every_n_steps=1000", "--trainer.val_check_interval=1000"]
ORDINARY = 5  # the step after DDCKronMuon's early refreshes, and before the last
FAMILIES = ("clock", "ordinal", "pfe", "jepa-cnn", "lm-quick", "vit-quick", "hf-lm")
OPTIMIZERS = ("DDCAdam", "DDCMuon", "DDCShampoo", "DDCKronMuon")


class WarnsOfWaits(Callback):
    """From the start of the ordinary step to that of the next."""

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("warn" if trainer.global_step + 1 == ORDINARY else "default")


class ReadsTheLoss(Callback):
    def on_before_backward(self, trainer, module, loss):
        loss.item()


class AsStrictAsNCCL(Callback):
    """Two ranks can share one GPU only over gloo, which also takes tensors that NCCL would not."""

    def setup(self, *_, **__):
        for name in ("all_reduce", "broadcast"):

            def checked(tensor, *args, collective=getattr(dist, name), **options):  # noqa: B008
                assert tensor.is_cuda
                assert tensor.is_contiguous()
                return collective(tensor, *args, **options)

            setattr(dist, name, checked)


@pytest.fixture(autouse=True)
def _leave_torch_as_it_was():
    yield
    torch.cuda.set_sync_debug_mode("default")
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def waits(monkeypatch):
    """Fits, and gives the files from which the ordinary step waited."""
    monkeypatch.setattr(ScheduledCallback, "is_due", lambda self, step: step == 0)

    def watch(config, *options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "called a synchronizing")
            fit(config, CUDA, *QUIET, "--trainer.callbacks+=test_cuda.WarnsOfWaits", *options)
        found = (w for w in caught if "called a synchronizing" in str(w.message))
        return [f"{Path(w.filename).name}:{w.lineno}" for w in found]

    return watch


@pytest.mark.parametrize("config", CONFIGS)
def test_fit_resume_and_evaluation_with_no_wait_in_an_ordinary_step(waits, config):
    assert [wait for wait in waits(config) if "masking_utils.py" not in wait] == []
    main(["fit", "--run_dir=run", "--trainer.max_steps=7"])
    for command in ("validate", "predict"):
        main([command, "--run_dir=run", CUDA])
    assert summary("run")["step"] == 7
    assert all(parameter.is_cpu for parameter in load_run("run").model.parameters())


def test_a_planted_wait_is_found(waits):
    (wait,) = waits("synthetic-relu", "--trainer.callbacks+=test_cuda.ReadsTheLoss")
    assert wait.startswith("test_cuda.py")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_gauges_found_are_the_architectures(name):
    build, counts = ARCHITECTURES[name]
    gauges = find_gauges(*move_data_to_device(build(), "cuda"), logits=True)
    found = Counter(gauge.kind for gauge in gauges)
    assert tuple(found[kind] for kind in KINDS) == counts


@pytest.mark.parametrize("config", FAMILIES)
def test_a_deterministic_run_is_its_branch_and_itself_without_measurements(config):
    options = [CUDA, "--trainer.deterministic=true", "--fisher.layers=true"]
    fit(config, *options, steps=12)
    main(["fit", "--branch_from=run", "--branch_step=4", "--run_dir=branch"])
    fit(config, *options, "--fisher=null", "--drift=null", run_dir="bare", steps=12)
    for other in ("branch", "bare"):
        torch.testing.assert_close(weights(other), weights("run"), rtol=0, atol=0)


@pytest.mark.parametrize("config", ["clock", "lm-quick", "vit-quick"])
def test_in_float64_it_trains_and_measures_as_the_host_does(config):
    options = ["--trainer.precision=64", "--fisher.layers=true", "--fisher.tolerance=1e-8"]
    found, expected = fit(config, *options, CUDA), fit(config, *options, run_dir="host")
    tags = [tag for tag in expected if isinstance(expected[tag], float) and tag != "fit_seconds"]
    assert {tag: found[tag] for tag in tags} == pytest.approx(
        {tag: expected[tag] for tag in tags}, rel=1e-4, abs=1e-7
    )


@pytest.mark.parametrize("size", [32, 64, 200, 600])
def test_an_eigendecomposition_of_any_size_comes_back_to_the_gpu(size):
    halves = torch.randn(3, size, size, device="cuda")
    values, vectors = eigh(matrices := halves @ halves.mT / size)
    torch.testing.assert_close(vectors * values[:, None] @ vectors.mT, matrices, rtol=0, atol=1e-4)


def test_one_rank_over_nccl():
    options = [CUDA, "--trainer.precision=64", "--model.optimizer=DDCKronMuon"]
    finish(start(*small("lm-quick", *options, "--trainer.strategy=ddp", "--run_dir=ddp")))
    fit("lm-quick", *options)
    torch.testing.assert_close(weights("ddp"), weights("run"), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("config", "optimizer"),
    [
        *(("lm-quick", o) for o in OPTIMIZERS),
        ("jepa-mlp", "DDCAdam"),
        ("grok-coefficient", "DDCAdam"),
    ],
)
def test_two_ranks_on_one_gpu_equal_one(config, optimizer):
    options = [CUDA, f"--model.optimizer={optimizer}", "--trainer.precision=64"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    gloo = ["--trainer.strategy=DDPStrategy", "--trainer.strategy.process_group_backend=gloo"]
    strict = "--trainer.callbacks+=test_cuda.AsStrictAsNCCL"
    args = ["-m", "gaugelab.cli", *small(config, *options, *gloo, strict, "--run_dir=two")]
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    nodes = [subprocess.Popen([*launch, f"--node-rank={n}", *args], **pipes) for n in (0, 1)]
    for node in nodes:
        finish(node)
    fit(config, *options)
    torch.testing.assert_close(weights("two"), weights("run"), rtol=0, atol=1e-9)


def test_a_sweeps_runs_share_the_gpu():
    Path("sweep.yaml").write_text("config: synthetic-relu\nseeds: [0, 1, 2]")
    options = small("synthetic-relu", CUDA)[3:]
    finish(start("sweep", "sweep.yaml", "--out=out", "--jobs=2", *options))
    for seed in range(3):
        assert "1 x cuda" in Path(f"out/logs/seed={seed}.log").read_text()


def test_compare_and_generate(capsys):
    for seed, name in enumerate("ab"):
        fit("lm-quick", CUDA, "--fisher=null", f"--seed_everything={seed}", run_dir=name)
    main(["compare", "a", "b", "--out=out"])
    assert json.loads(Path("out/comparison.json").read_text())["kl"] > 0
    capsys.readouterr()
    main(["generate", "--run_dir=a", "--prompt=5 times", "--max_tokens=9"])
    assert capsys.readouterr().out.startswith("5 times")


def test_predict_on_image_files():
    fit("timm-finetune", CUDA, "--fisher=null")
    main(["predict", "--run_dir=run", "--inputs", "images/val", "--top_k=1"])
    assert len(Path("run/predictions.csv").read_text().splitlines()) == 1 + 7
