"""An ordinary step: its settings, its precision, what it asks of a device, and compiling it."""

import copy
from functools import partial

import pytest
import timm
import torch
from marks import quick_only
from torch.optim import lr_scheduler
from torch.overrides import TorchFunctionMode
from twins import Operations, gauges_of, log_probabilities, loss_of, train, transformer

from gaugelab.optim import DDCAdam, DDCKronMuon, DDCMuon, DDCShampoo, find_gauges, param_groups
from gaugelab.optim.muon import newton_schulz

SCHEDULES = {
    "one_cycle": partial(lr_scheduler.OneCycleLR, max_lr=2e-2, total_steps=13),
    "cyclic": partial(lr_scheduler.CyclicLR, base_lr=1e-3, max_lr=2e-2, step_size_up=3),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=12),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [(DDCAdam, torch.optim.AdamW, 1e-5), (DDCMuon, torch.optim.Muon, 0.03)],
)
def test_a_scheduler_acts_as_on_torchs_own_optimizer(schedule, ours, theirs, error):
    start, grads, moves = torch.randn(24, 24), torch.randn(12, 24, 24), []
    for build in (partial(ours, gauges=[]), theirs):
        weight = start.clone().requires_grad_()
        optimizer = build([{"params": [weight], "role": "hidden"}], lr=1e-2, weight_decay=0.0)
        scheduler = SCHEDULES[schedule](optimizer)
        for grad in grads:
            weight.grad = grad.clone()
            optimizer.step()
            scheduler.step()
        moves.append(weight.detach() - start)
    assert (moves[0] - moves[1]).norm() < error * moves[1].norm()


@pytest.mark.parametrize("base", [DDCMuon, DDCShampoo])
def test_adam_beside_a_matrix_rule_is_adamw_at_its_own_rate_in_decay_too(base):
    ours = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    groups = [{"params": [ours], "role": "embedding"}]
    optimizers = [
        base(groups, [], lr=0.02, adam_lr_factor=0.015, weight_decay=0.1),
        torch.optim.AdamW([theirs], lr=0.02 * 0.015, weight_decay=0.1),
    ]
    for grad in torch.randn(20, 5, 4, dtype=torch.float64):
        ours.grad, theirs.grad = grad, grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-13)


def test_torchs_fused_kernel_in_float32_follows_the_formula_in_float64():
    exact = transformer(norm="rms", bias=False)
    rounded, before = copy.deepcopy(exact).float(), loss_of(exact)
    for model in (exact, rounded):
        train(model, DDCAdam(param_groups(model), gauges_of(model), weight_decay=1.0), 12)
    assert loss_of(exact) < before - 0.01
    found = log_probabilities(rounded).double()
    torch.testing.assert_close(found, log_probabilities(exact), rtol=0, atol=2e-4)


@pytest.mark.parametrize("shape", [(64, 64), (64, 256), (256, 64)])
@pytest.mark.parametrize("decades", [1, 3, 8])
def test_newton_schulz_in_bfloat16_is_nearly_as_accurate_as_torchs_muon(shape, decades):
    """A wide matrix takes three steps at once, which about doubles the round-off."""
    u, _, vh = torch.linalg.svd(torch.randn(*shape), full_matrices=False)
    grad = u * torch.logspace(0, -decades, 64) @ vh
    exact = newton_schulz(grad.double()[None], 5)[0]
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = grad
    torch.optim.Muon([weight], lr=1.0, momentum=0.0, nesterov=False).step()
    theirs = -weight.detach() / max(1, shape[0] / shape[1]) ** 0.5
    ours = newton_schulz(grad[None], 5, torch.bfloat16)[0]
    assert (ours - exact).norm() < (1.5 if shape[0] == shape[1] else 2.5) * (theirs - exact).norm()
    assert torch.linalg.matrix_norm(ours, 2) < 1.3


class TensorFloat32(TorchFunctionMode):
    """Rounds the factors of every float32 product to ten bits, as recent GPUs may."""

    def __enter__(self):
        torch.set_float32_matmul_precision("high")
        return super().__enter__()

    def __exit__(self, *error):
        torch.set_float32_matmul_precision("highest")
        return super().__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if (
            func.__name__ in ("matmul", "__matmul__", "bmm", "mm")
            and args[0].dtype == torch.float32
        ):
            args = [(x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in args]
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("vertical", ["frozen", "adam"])
def test_tf32_rounds_the_update_and_not_the_weights(vertical):
    start, moves = transformer(torch.float32), []
    for mode in (torch.no_grad(), TensorFloat32()):
        model = copy.deepcopy(start)
        optimizer = DDCAdam(
            param_groups(model), gauges_of(model), lr=1e-5, eps=1e-4, vertical=vertical
        )
        (loss_of(model) + sum(p.abs().sum() for p in model.parameters()) * 1e-4).backward()
        optimizer.tolerance = float("inf")
        with mode:
            optimizer.step()
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        moves.append(torch.cat([(new - old).flatten() for new, old in pairs]))
    assert 0 < (moves[0] - moves[1]).norm() < 0.05 * moves[0].norm()


def test_an_ordinary_step_on_a_deep_vit_is_few_operations_and_reads_no_value():
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=10, embed_dim=48)
    inputs = torch.randn(2, 3, 32, 32)
    optimizer = DDCAdam(param_groups(model), find_gauges(model, inputs, logits=True))
    model(inputs).log_softmax(1)[0, 0].backward()
    optimizer.step()
    with Operations() as seen:
        optimizer.step()
    assert 100 < len(seen.launches) <= 300
    assert not {"_local_scalar_dense", "nonzero", "equal", "_linalg_eigh"} & {*seen.names}


@pytest.mark.parametrize("rate", quick_only([float], [float, torch.tensor]))
@pytest.mark.parametrize("base", quick_only([DDCAdam], [DDCAdam, DDCMuon, DDCShampoo, DDCKronMuon]))
def test_a_compiled_step_is_the_eager_one_and_is_traced_once(base, rate):
    def counting(graph, inputs):
        traced_at.append(count)
        return graph

    torch.compiler.reset()
    models, traced_at = [transformer(depth=1)], []
    models.append(copy.deepcopy(models[0]))
    before = loss_of(models[0])
    for model, compiled in zip(models, (False, True), strict=True):
        optimizer = base(param_groups(model), gauges_of(model), lr=rate(1e-2), refresh_every=4)
        schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = torch.compile(optimizer.step, backend=counting) if compiled else optimizer.step
        for count in range(10):  # noqa: B007
            optimizer.zero_grad()
            loss_of(model).backward()
            step()
            schedule.step()
    assert traced_at == [0]
    assert loss_of(models[1]) < before - 0.01
    torch.testing.assert_close(*([*m.parameters()] for m in models), rtol=0, atol=1e-10)


def test_torch_has_the_private_functions_that_we_use():
    assert callable(torch._fused_adamw_)
    assert callable(torch._foreach_copy_)
    assert isinstance(torch.cpu._is_avx512_bf16_supported(), bool)
    assert torch.zeros(2, 2)[0]._is_view()
    assert {"tree_leaves", "tree_map", "tree_map_only"} <= vars(torch.utils._pytree).keys()
