"""Several ranks on the CPU compute what one does."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from marks import quick_only
from runs import CONFIGS, finish, fit, small, start, summary, weights

from gaugelab.cli import load_run

QUICK = {("clock", 2)}
# BatchNorm's statistics, mixup's pairs and dropped paths are each rank's own.
PER_RANK = ("jepa-cnn", "jepa-resnet", "vit-imagenet100")


REPLICAS = """
import torch
from lightning.pytorch import Callback

class Identical(Callback):
    def on_before_backward(self, trainer, module, loss):
        draw = float(torch.rand(()))  # as for dropout
        assert (draw == trainer.strategy.broadcast(draw)) == trainer.is_global_zero

    def on_train_end(self, trainer, module):
        for parameter in module.parameters():
            assert torch.equal(parameter, trainer.strategy.broadcast(parameter.detach()))
        assert trainer.world_size > 1
"""


def ddp(ranks):
    return [f"--trainer.devices={ranks}", "--trainer.strategy=ddp"]


@pytest.mark.parametrize(
    ("config", "ranks"),
    quick_only(
        QUICK,
        [
            *((config, 2) for config in CONFIGS),
            ("clock", 3),  # 101 held-out pairs
            ("ordinal", 3),
            ("lm-quick", 3),
            ("vit-quick", 3),
        ],
    ),
)
def test_ranks_that_share_uneven_batches_equal_one(config, ranks):
    options = ["--trainer.precision=64"]
    options += ["--model.transformer.width=48"] * (config == "lm")  # else minutes in float64
    checked = ["--trainer.callbacks+=replicas.Identical", "--run_dir=many"]
    Path("replicas.py").write_text(REPLICAS)
    _, errors = finish(start(*small(config, *options, *checked, *ddp(ranks), steps=3)))
    assert errors.count("no Fourier basis") == (config == "clock-power")
    assert errors.count("\n") == errors.count("no Fourier basis") + errors.count("are no minimum")
    one, many = fit(config, *options, steps=3), summary("many")
    assert one.keys() == many.keys()
    if config not in PER_RANK:
        torch.testing.assert_close(weights("many"), weights("run"), rtol=0, atol=1e-9)
        numbers = [tag for tag in one if isinstance(one[tag], float) and tag != "fit_seconds"]
        expected = pytest.approx({tag: one[tag] for tag in numbers}, rel=1e-5, abs=1e-9)
        assert {tag: many[tag] for tag in numbers} == expected
        # An order that cannot be read is null, which `approx` does not take.
        assert {tag for tag in one if one[tag] is None} == {t for t in many if many[t] is None}


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_stops_all_ranks_at_one_saved_step(ranks, number):
    options = ["--fisher=null", "--spectrum=null", "--snapshots=null", "--run_dir=run"]
    options += ["--trainer.val_check_interval=1000", *ddp(ranks) * (ranks > 1)]
    process = start(*small("clock", *options, steps=600))
    next(line for line in process.stdout if line.split()[0] == "step")
    process.send_signal(number)
    out, errors = finish(process, code=128 + number)
    assert "Traceback" not in errors
    assert f"at step {load_run('run').step}. Resume with --run_dir=run" in out


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["DDCMuon", "DDCShampoo", "DDCKronMuon"])
def test_two_torchrun_nodes_with_accumulation_clipping_and_shared_matrix_work(optimizer):
    options = [f"--model.optimizer={optimizer}", "--trainer.precision=64", "--fisher.layers=true"]
    options += [
        "--trainer.accumulate_grad_batches=2",
        "--data.batch_size=6",
        "--fisher.density=true",
    ]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    args = small("lm-quick", *options, "--trainer.num_nodes=2", *ddp(1), "--run_dir=many")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    nodes = [
        subprocess.Popen([*launch, f"--node-rank={rank}", "-m", "gaugelab.cli", *args], **pipes)
        for rank in range(2)
    ]
    assert "2 x cpu" in [finish(node)[0] for node in nodes][0]  # noqa: RUF015
    assert fit("lm-quick", *options)["fisher/trace"] == pytest.approx(
        summary("many")["fisher/trace"]
    )
    torch.testing.assert_close(weights("many"), weights("run"), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_two_slurm_tasks_in_bfloat16_through_torch_compile(monkeypatch):
    """What `srun` sets in the environment, on one machine."""
    options = ["--trainer.precision=bf16-mixed", "--model.optimizer=DDCMuon"]
    args = small("lm-quick", *options, "--model.compile=true", "--trainer.num_nodes=2", *ddp(1))
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.getsockname()[1]}
    job |= {
        "SLURM_NTASKS": 2,
        "SLURM_NTASKS_PER_NODE": 1,
        "SLURM_JOB_NAME": "test",
        "SLURM_LOCALID": 0,
    }
    tasks = []
    for rank in range(2):
        with monkeypatch.context() as patch:
            for name, value in (job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank}).items():
                patch.setenv(name, str(value))
            tasks.append(start(*args, "--run_dir=many"))
    for task in tasks:
        finish(task)
    expected = fit("lm-quick", *options)["val/loss"]
    idle = fit("lm-quick", *options, "--model.optimizer.lr=0", run_dir="idle")["val/loss"]
    assert idle - summary("many")["val/loss"] == pytest.approx(idle - expected, rel=0.1)
    assert expected < idle - 0.01


COLLECTIVES = """
from lightning.pytorch import Callback
from traffic import Traffic

from gaugelab.lightning_modules import Grokking

class Watch(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        self.traffic = Traffic().__enter__()
        begin = lambda *_: setattr(self.traffic, "phase", "forward")
        self.hook = module.network.register_forward_pre_hook(begin)

    def on_before_backward(self, *_):
        self.traffic.__exit__(None, None, None)
        self.hook.remove()
        with open("counts", "a") as counts:
            counts.write(str(len(self.traffic.calls["forward"])))

class WatchBetweenSteps(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 4:
            self.traffic = Traffic().__enter__()

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 4:
            self.traffic.__exit__(None, None, None)
            assert self.traffic.calls[None] == [("allreduce_", 24)]  # the guard's, read late

class Choosy(Grokking):
    def train_score(self, batch):
        return {name: x[batch[1] < 5] for name, x in self.score(batch).items()}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("model", "count"), [([], 0), (["--model=collectives.Choosy"], 1)])
def test_only_a_score_that_may_drop_samples_has_a_collective_before_backward(model, count):
    Path("collectives.py").write_text(COLLECTIVES)
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    options = [*model, "--trainer.precision=64", "--fisher=null"]
    watched = ["--trainer.callbacks+=collectives.Watch", "--run_dir=many", *ddp(2)]
    finish(start(*small("clock", *options, *watched)))
    assert Path("counts").read_text() == str(count) * 12
    fit("clock", *options)
    torch.testing.assert_close(weights("many"), weights("run"), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_between_two_steps_the_ranks_exchange_only_the_guards_news():
    Path("collectives.py").write_text(COLLECTIVES)
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    options = [f"--{slot}=null" for slot in ("drift", "fisher", "spectrum", "snapshots")]
    watched = ["--trainer.callbacks+=collectives.WatchBetweenSteps", "--run_dir=run", *ddp(2)]
    finish(start(*small("clock", *options, *watched)))
    assert summary("run")["finished"]
