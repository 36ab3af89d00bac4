"""Sort a model's parameters by the role they play."""

from typing import Any, Literal, get_args

from torch import Tensor, nn

Role = Literal["hidden", "embedding", "vector"]
ROLES: tuple[Role, ...] = get_args(Role)


def param_groups(model: nn.Module, *, decay_vectors: bool = False) -> list[dict[str, Any]]:
    """Parameter groups for any optimizer, each marked with its `role`.

    - `hidden`: the matrices and convolution kernels that Muon and Shampoo precondition.
    - `embedding`: embeddings, learned tokens, a convolution that reads pixels, and the head.
    - `vector`: gains, biases and scalars. They get no weight decay unless `decay_vectors`.

    A group is marked `experts` if its weights with three axes are [experts, out, in].
    Frozen parameters and empty groups are left out.
    """
    outer = _outer_weights(model)
    sorted_: dict[Role, list[Tensor]] = {role: [] for role in ROLES}
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        if sum(size > 1 for size in parameter.shape) < 2 and parameter not in outer:
            sorted_["vector"].append(parameter)
        else:
            sorted_["embedding" if parameter in outer else "hidden"].append(parameter)
    groups = [
        {"params": parameters, "role": role}
        | ({"weight_decay": 0.0} if role == "vector" and not decay_vectors else {})
        for role, parameters in sorted_.items()
    ]
    if experts := expert_weights(model).intersection(hidden := sorted_["hidden"]):
        kernels = [p for p in hidden if p.ndim == 3 and p not in experts]
        groups[0] |= {"params": [p for p in hidden if p.ndim != 3 or p in experts], "experts": True}
        groups.append({"params": kernels, "role": "hidden"})
    return [group for group in groups if group["params"]]


def expert_weights(model: nn.Module) -> set[Tensor]:
    """The parameters that hold several matrices: those with three axes, outside a convolution."""
    kernels = (nn.Conv1d, nn.ConvTranspose1d)
    in_kernels = {p for m in model.modules() if isinstance(m, kernels) for p in m.parameters()}
    return {
        p for p in model.parameters() if p.ndim == 3 and min(p.shape) > 1 and p not in in_kernels
    }


def _outer_weights(model: nn.Module) -> set[Tensor]:
    """The weights that face the model's inputs or outputs."""
    repeated = {p for m in model.modules() if isinstance(m, nn.ModuleList) for p in m.parameters()}
    matrices = [(name, p) for name, p in model.named_parameters() if p.ndim > 1]
    # The last matrix is the head, unless the model ends in its stack of layers.
    outer: set[Tensor] = {p for _, p in matrices[-1:] if p not in repeated}
    for name, parameter in matrices:
        owner_name, _, leaf = name.rpartition(".")
        owner = model.get_submodule(owner_name)
        is_table = isinstance(owner, nn.Embedding | nn.EmbeddingBag)
        is_head = owner_name.rpartition(".")[2] in ("head", "lm_head", "classifier", "unembed")
        reads_pixels = isinstance(owner, nn.Conv2d) and owner.in_channels <= 3
        is_token = any(word in leaf.lower() for word in ("emb", "pos", "token"))
        if is_table or is_head or reads_pixels or is_token:
            outer.add(parameter)
    return outer
