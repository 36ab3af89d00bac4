"""The function of `blocks.py` with less work, for as long as nothing can tell the difference.

It saves three things. Attention is fused. A network that answers at its last token computes only
that position in its last block. And the first block's projections depend only on (token, position),
so a batch larger than the vocabulary looks them up in a table.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as registry

from .blocks import ACTIVATIONS, MLP, Attention, Block
from .fourier import FourierEmbedding, PrimeFourierEmbedding

# Each of these is deterministic, and treats every position of every sequence alone.
_POSITIONWISE = frozenset(
    [
        *(nn.Embedding, FourierEmbedding, PrimeFourierEmbedding, nn.Flatten, nn.Sequential),
        *(nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Identity, *ACTIVATIONS.values()),
    ]
)
# The parts that this file computes by itself, and so must find as they were built.
_INLINED = {
    Block: {"attention": Attention, "mlp": MLP},
    Attention: {"pattern": nn.Softmax},
    MLP: {},
}


def is_unobserved(network: nn.Module) -> bool:
    """Whether no module in `network` has a hook or has been replaced by another kind."""
    hooks = (
        len(registry._global_forward_hooks)
        + len(registry._global_forward_pre_hooks)
        + len(registry._global_backward_hooks)
        + len(registry._global_backward_pre_hooks)
    )
    return hooks + _interventions(network) == 0


def _interventions(parent: nn.Module) -> int:
    """How many hooks and replacements there are below `parent`.

    `torch.compile` does not guard on a module's hooks, but it does on what is read through `vars`.
    All are counted, so that any change recompiles.
    """
    count, inlined = 0, _INLINED.get(type(parent), {})
    for name, child in parent._modules.items():
        if child is None:
            continue
        state, kind = vars(child), type(child)
        count += len(state["_forward_hooks"]) + len(state["_forward_pre_hooks"])
        count += len(state["_backward_hooks"]) + len(state["_backward_pre_hooks"])
        count += "forward" in state
        if type(parent) is nn.ModuleList:
            count += kind is not Block
        elif name in inlined:
            count += kind is not inlined[name] or state.get("dim", -1) != -1
        else:
            count += kind not in _POSITIONWISE and name != "blocks"
        if state["_modules"]:
            count += _interventions(child)
    return count


def run_block(
    block: Block, x: Tensor, rows: Tensor | None, only_last: bool
) -> tuple[Tensor, Tensor]:
    """A block's output, and its MLP's hidden units.

    `x` is [batch, length, width], or a table [vocabulary, length, width] of `rows`.
    """
    outputs = slice(-1 if only_last else 0, None)
    attended = _attend(block.attention, block.attention_norm(x), rows, outputs)
    x = _select(x, rows, outputs) + attended
    mlp, normed = block.mlp, block.mlp_norm(x)
    if mlp.gate is None and type(mlp.activation) is nn.ReLU and type(mlp.up) is nn.Linear:
        # In place, and on a matrix: in place on a view would make autograd copy it.
        hidden = mlp.up(normed.flatten(0, 1)).relu_().unflatten(0, x.shape[:2])
    else:
        hidden = mlp.hidden(normed)
    neurons = mlp.neurons(hidden)
    return x + mlp.down(neurons), neurons


def _attend(attention: Attention, x: Tensor, rows: Tensor | None, outputs: slice) -> Tensor:
    length, everything = x.shape[1], slice(None)
    q = attention.split_heads(attention.query(x[:, outputs]), length)
    k = attention.split_heads(attention.key(x), length)
    v = _select(attention.value(x).unflatten(-1, (attention.heads, -1)), rows, everything)
    if q.shape[1] == 1:  # broadcasting beats many tiny matrix products
        pattern = _last_scores(q[:, 0] * q.shape[-1] ** -0.5, k, rows).softmax(1)
        return attention.output((pattern[..., None] * v).sum(1, keepdim=True).flatten(2))

    q, k = _select(q, rows, everything), _select(k, rows, everything)
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # [batch, heads, length, d]
    if q.is_cpu and q.dtype == torch.bfloat16:  # there the fused kernel takes 3 to 5 times as long
        mixed = attention.mix(q, k, v)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return attention.output(mixed.transpose(1, 2).flatten(2))


def _select(x: Tensor, rows: Tensor | None, positions: slice) -> Tensor:
    """Some positions of each sequence, read from a table if there are `rows`."""
    if rows is None:
        return x[:, positions]
    rows = rows[:, positions]
    # A row's gradient is a sum over the batch, which would stall in 16 bits.
    table = x.flatten(0, 1).to(torch.promote_types(x.dtype, torch.float32))
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape).to(x.dtype)


def _last_scores(q: Tensor, k: Tensor, rows: Tensor | None) -> Tensor:
    """Attention scores [batch, length, heads] of each sequence's last query, [*, heads, d]."""
    if rows is None:
        return (q[:, None] * k).sum(-1)
    (batch, length), vocab = rows.shape, len(q)
    asking = rows[:, -1] // length
    if vocab**2 > batch * q.shape[-1]:
        return _last_scores(q.index_select(0, asking), _select(k, rows, slice(None)), None)
    table = torch.einsum("ahd,bthd->abth", q, k)  # every query against every key
    return _select(table.flatten(0, 1), asking[:, None] * vocab * length + rows, slice(None))
