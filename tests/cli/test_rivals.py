"""Other people's optimizers, named in a config."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from marks import quick_only
from runs import fit, refusal, small, weights
from twins import loss_of, transformer

from gaugelab.cli import load_run
from gaugelab.lightning_modules.optimizers import build_optimizer
from gaugelab.optim import param_groups

OFF = ["--fisher=null", "--drift=null"]
PLACEHOLDERS = """
import torch

UNSET = object()


class Mine(torch.optim.SGD):
    def __init__(self, params, lr: float = 0.1, nesterov: bool = UNSET):
        super().__init__(params, lr, momentum=0.9, nesterov=nesterov is True)
"""


def test_torchs_muon_and_an_adamw_beside_it_step_as_a_users_own_pair_would():
    model, settings = transformer(torch.float32), {"lr": 0.01, "weight_decay": 0.2}
    peer = copy.deepcopy(model)
    ours = build_optimizer(partial(torch.optim.Muon, momentum=0.7, **settings), param_groups(model))
    hidden, *others = param_groups(peer)
    pair = (
        torch.optim.Muon(hidden["params"], momentum=0.7, **settings),
        torch.optim.AdamW(others, betas=(0.7, 0.95), **settings),
    )
    for network, optimizers in ((model, [ours]), (peer, pair)):
        for _ in range(3):
            network.zero_grad()
            loss_of(network).backward()
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(model.state_dict(), peer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "optimizer", quick_only(["torch.optim.Muon"], ["torch.optim.Muon", "pytorch_optimizer.KLSOAP"])
)
def test_a_rival_trains_every_weight_and_resumes_exactly(optimizer):
    options = [f"--model.optimizer={optimizer}", "--model.schedule=null", *OFF]
    fit("lm-quick", *options, run_dir="unbroken")
    fit("lm-quick", *options, steps=3)
    halfway = weights("run")
    fit("lm-quick", *options)
    assert not [name for name, value in weights("run").items() if value.equal(halfway[name])]
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_a_setting_that_muon_refuses_is_named():
    args = small("lm-quick", "--model.optimizer=torch.optim.Muon", "--model.optimizer.momentum=-1")
    assert "momentum" in refusal(args)


def test_an_optimizer_whose_defaults_are_placeholders():
    Path("placeholders.py").write_text(PLACEHOLDERS)
    options = ["--model.optimizer=placeholders.Mine", "--model.optimizer.dict_kwargs.nesterov=true"]
    fit("synthetic-relu", *options, *OFF)
    saved = torch.load("run/checkpoints/last.ckpt", weights_only=True)["optimizer_states"]
    assert saved[0]["param_groups"][0]["nesterov"] is True


@pytest.mark.parametrize(
    "optimizer",
    quick_only(["DDCKronMuon"], ["torch.optim.AdamW", "torch.optim.Muon", "DDCKronMuon"]),
)
def test_the_embeddings_rate_has_a_factor_under_any_optimizer(optimizer):
    moves = []
    for factor in (1, 3):
        options = [f"--model.optimizer={optimizer}", f"--model.embedding_lr_factor={factor}"]
        fit("lm-quick", *options, "--model.gauges=[]", *OFF, run_dir=f"x{factor}", steps=1)
        before, after = (load_run(f"x{factor}", step).model.state_dict() for step in (0, 1))
        moves.append({name: float((after[name] - before[name]).norm()) for name in after})
    ratios = {name: moves[1][name] / moves[0][name] for name in moves[0]}
    outer = {"network.embedding.weight", "network.head.weight"}
    assert outer < ratios.keys()
    assert ratios == pytest.approx({name: 3 if name in outer else 1 for name in ratios}, rel=1e-2)
    assert "at least 0" in refusal(small("lm-quick", "--model.embedding_lr_factor=-1"))
