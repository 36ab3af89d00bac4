import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
from runs import fit, miniature_mnist

from gaugelab.cli import load_run
from gaugelab.datamodules import MnistArithmetic
from gaugelab.lightning_modules import Jepa
from gaugelab.lightning_modules.networks.jepa import BlockRotation

QUIET = ["--fisher=null", "--drift=null", "--trainer.val_check_interval=1000"]


def digit_of(images):
    return images[:, 0, 4:24].unflatten(1, (10, 2)).mean((2, 3)).argmax(1)


def test_targets_are_training_images_of_the_answer():
    miniature_mnist(Path("data"))
    data = MnistArithmetic(seen=[2, -3], unseen=[5], val_size=11, batch_size=20)
    data.setup("fit")
    assert [data.size(split) for split in ("train", "val", "test")] == [60, 11, 23]
    trained, held_out = ({bytes(x.numpy()) for x in data.split(s)[0][0]} for s in ("train", "val"))
    assert not trained & held_out
    for (images, steps), digits, targets, unseen in islice(data.train_dataloader(), 5):
        assert torch.equal(digit_of(images), digits)
        assert torch.equal(digit_of(targets), (digits + steps) % 10)
        assert {bytes(target.numpy()) for target in targets} <= trained
        assert ({*steps.tolist()}, {*unseen.tolist()}) == ({2, -3}, {5})


@pytest.mark.parametrize("frequencies", [1, 5])
def test_rotations_are_a_representation_of_the_ten_digits(frequencies):
    turn, z = BlockRotation(frequencies, "fixed"), torch.randn(4, 64)
    a, b = torch.tensor([1, -3, 7, 4]), torch.tensor([9, 5, -2, 6])
    torch.testing.assert_close(turn(turn(z, a), b), turn(z, (a + b) % 10), atol=1e-4, rtol=0)
    assert len(turn.angles.unique()) == frequencies
    assert (turn(z, a) - z).norm(dim=1).min() > 1


def test_the_loss_is_vicreg():
    module = Jepa(seen=[1], unseen=[2]).double()
    images, targets = torch.rand(2, 9, 1, 28, 28, dtype=torch.float64)
    steps = torch.ones(9, dtype=torch.long)
    found = module.train_score(((images, steps), torch.arange(9), targets, 2 * steps))[
        "loss"
    ].mean()
    z = module.network.encode(images)
    error = (module(images, steps) - module.network.encode(targets)).square().mean()
    spread = (0.1 - (z.var(0) + 1e-4).sqrt()).relu().mean()
    redundancy = z.T.cov().fill_diagonal_(0).square().sum() / 64
    torch.testing.assert_close(
        found, 25 * error + 5 * spread + 0.04 * redundancy, rtol=1e-12, atol=0
    )


def test_the_target_moves_once_an_optimizer_step_with_its_statistics():
    options = ["--trainer.accumulate_grad_batches=3", "--model.ema=0.75", "--snapshots.every=1"]
    fit("jepa-cnn", *QUIET, *options, "--model.schedule=null", steps=2)
    before, after = (load_run("run", step).model for step in (1, 2))
    for name, target in after.target.state_dict().items():
        if target.is_floating_point():
            old, online = before.target.state_dict()[name], after.network.encoder.state_dict()[name]
            assert not torch.equal(old, online)
            torch.testing.assert_close(target, 0.75 * old + 0.25 * online)


def test_rotations_generalise_to_unseen_steps_and_the_additive_predictor_does_not():
    options = [*QUIET, "--data.batch_size=30", "--data.augment=0", "--latent=null"]
    rotating = fit("jepa-mlp", *options, run_dir="mfr", steps=250)
    assert rotating["val/zero_shot_accuracy"] == rotating["val/rollout_accuracy"] == 1
    additive = fit("jepa-mlp", *options, "--model.predictor=additive", steps=250)
    assert additive["val/accuracy"] > 0.9
    assert additive["val/zero_shot_accuracy"] < 0.4


@pytest.mark.parametrize("angles", ["learned", "random"])
def test_learned_angles_move(angles):
    fit("jepa-mlp", *QUIET, f"--model.angles={angles}", "--model.predictor=sfr")
    first, last = (load_run("run", step).model.angles() for step in (0, 6))
    assert (first != last).all()
    assert ((first - torch.pi / 5).abs().max() < 0.05) == (angles == "learned")


@pytest.mark.slow
def test_real_mnist_unpacks_without_a_network_and_is_learned(real_data):
    shutil.copytree(real_data / "MNIST", "real/MNIST", copy_function=shutil.copyfile)
    for folder in ("real/MNIST", "real/MNIST/raw"):
        Path(folder).chmod(0o755)
    options = ["--data.root=real", "--data.val_size=1000", "--data.batch_size=128"]
    found = fit("jepa-mlp", *QUIET, *options, "--trainer.log_every_n_steps=100", steps=500)
    assert found["val/zero_shot_accuracy"] > 0.9
