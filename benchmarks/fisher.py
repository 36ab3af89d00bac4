"""The top ten Fisher eigenvalues of the clock's network to 1e-3, beside two libraries' own."""

from functools import partial
from itertools import count

import torch
from curvlinops import GGNLinearOperator
from hessian_eigenthings import GGNOperator, lanczos, supervised_forward, supervised_loss_of_output
from scipy.sparse.linalg import eigsh
from timing import DEVICE, race
from torch import Tensor, nn

from gaugelab.callbacks import fisher_spectrum
from gaugelab.datamodules import ModularTable
from gaugelab.lightning_modules.networks import Transformer

if __name__ == "__main__":
    torch.manual_seed(0)
    tokens, answers = (tensor.to(DEVICE) for tensor in ModularTable().split("train"))
    model, found = Transformer(114, 3, 113).to(DEVICE), {}
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), answers).backward()
        optimizer.step()

    def curvlinops() -> Tensor:
        parameters, data = list(model.parameters()), [(tokens, answers)]
        loss = nn.CrossEntropyLoss()
        operator = GGNLinearOperator(model, loss, parameters, data, check_deterministic=False)
        values = eigsh(operator.to_scipy(), k=10, tol=1e-3, return_eigenvectors=False)
        return torch.from_numpy(values).double().sort(descending=True).values

    def eigenthings(steps: int) -> Tensor:
        loss = supervised_loss_of_output(nn.CrossEntropyLoss())
        operator = GGNOperator(model, [(tokens, answers)], supervised_forward, loss)
        return lanczos(operator, k=10, max_iter=steps, seed=0).eigenvalues.double().cpu()

    def ours() -> Tensor:
        return fisher_spectrum(model, tokens, top_k=10, trace_samples=2).eigenvalues

    def keep(name: str) -> None:
        found[name] = contenders[name]()

    # It runs a fixed number of steps, so it is told the fewest that are accurate enough.
    exact = fisher_spectrum(model, tokens, top_k=10, tolerance=1e-5).eigenvalues
    steps = next(n for n in count(20) if torch.allclose(eigenthings(n), exact, rtol=1e-3, atol=0))
    contenders = {
        "curvlinops and eigsh": curvlinops,
        f"hessian-eigenthings, told {steps} steps": partial(eigenthings, steps),
        "fisher_spectrum": ours,
    }
    title = "Top ten Fisher eigenvalues, 3,763 pairs, all on our network"
    race(title, {name: partial(keep, name) for name in contenders}, rounds=3)
    for values in found.values():
        torch.testing.assert_close(values, exact, rtol=1e-3, atol=0)
