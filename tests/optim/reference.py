"""The method written out slowly and literally, in float64, with nothing from gaugelab.optim.

`Reference` is the joint construction on an RMSNorm/ReLU transformer without biases.
`log_norm_step` is the paper's update for one scale gauge.
"""

import torch

FLOOR = 0.5


class Adam:
    def __init__(self):
        self.m = self.v = self.t = 0

    def __call__(self, g):
        self.t += 1
        self.m = 0.9 * self.m + 0.1 * g
        self.v = 0.999 * self.v + 0.001 * g**2
        return self.m / (1 - 0.9**self.t) / ((self.v / (1 - 0.999**self.t)).sqrt() + 1e-8)


class Muon:
    def __init__(self):
        self.m = 0

    def look_ahead(self, g):
        self.m = 0.95 * self.m + 0.05 * g
        return 0.05 * g + 0.95 * self.m

    def __call__(self, g):
        u, s, vh = torch.linalg.svd(self.look_ahead(g), full_matrices=False)
        s = s / s.norm()
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        return max(1, g.shape[0] / g.shape[1]) ** 0.5 * u @ torch.diag(s) @ vh


class Shampoo(Muon):
    """With the dense preconditioner `(L kron R)^(-1/4)` on the flattened matrix."""

    def __init__(self, refresh_every=1):
        super().__init__()
        self.left = self.right = self.t = 0
        self.refresh_every = refresh_every

    def __call__(self, g):
        self.left = 0.95 * self.left + 0.05 * g @ g.T
        self.right = 0.95 * self.right + 0.05 * g.T @ g
        if self.t % self.refresh_every == 0:
            left, right = (
                f / f.diagonal().mean() + 1e-3 * torch.eye(len(f), dtype=f.dtype)
                for f in (self.left, self.right)
            )
            values, vectors = torch.linalg.eigh(torch.kron(left, right))
            self.root = vectors @ torch.diag(values**-0.25) @ vectors.T
        self.t += 1
        u = (self.root @ self.look_ahead(g).flatten()).view(g.shape)
        return max(1, g.shape[0] / g.shape[1]) ** 0.5 * min(g.shape) ** 0.5 * u / u.norm()


class Reference:
    def __init__(self, model, hidden_rule, lr, decay, refresh_every):
        self.model, self.lr, self.decay = model, lr, decay
        self.refresh_every, self.count, self.grams = refresh_every, 0, {}
        self.hidden_rule, self.rules, self.bases = hidden_rule, {}, {}
        blocks = [f"blocks.{i}." for i in range(len(model.blocks))]
        self.heads = model.blocks[0].attention.heads
        self.norms = {"norm": ["head"]}
        for b in blocks:
            self.norms[b + "attention_norm"] = [
                b + f"attention.{x}" for x in ("query", "key", "value")
            ]
            self.norms[b + "mlp_norm"] = [b + "mlp.up"]
        self.units = [(b + "mlp_norm", b + "mlp.up", b + "mlp.down") for b in blocks]
        self.pairs = [(b + "attention.query", b + "attention.key") for b in blocks]
        self.pairs += [(b + "attention.value", b + "attention.output") for b in blocks]
        w = self.read(lambda p: p)
        self.mean_row = w["head"].mean(0)
        w["head"] = w["head"] - self.mean_row
        self.modes = {n: self.norm_mode(w, n) for n in self.norms}
        self.modes |= {unit: self.unit_mode(w, *unit) for unit in self.units}

    def read(self, get):
        named = self.model.named_parameters()
        return {name.removesuffix(".weight"): get(p).detach().clone() for name, p in named}

    def norm_mode(self, w, norm):
        columns = torch.cat([w[name] for name in self.norms[norm]]).norm(dim=0)
        return w[norm].abs().log() - columns.log()

    def unit_mode(self, w, norm, up, down):
        return (w[up] * w[norm]).norm(dim=1).log() - w[down].norm(dim=0).log()

    def zero_grad(self):
        self.model.zero_grad()

    def frame(self, w):
        scale = {name: torch.ones_like(weight) for name, weight in w.items()}
        for norm, readers in self.norms.items():
            scale[norm] /= w[norm].abs()
            for name in readers:
                scale[name] *= w[norm].abs()
        for norm, up, down in self.units:
            incoming, outgoing = (w[up] * w[norm]).norm(dim=1), w[down].norm(dim=0)
            c = ((incoming * outgoing) ** 2 + FLOOR**4) ** (1 / 4) / incoming
            scale[up] *= c[:, None]
            scale[down] /= c
        return scale

    def step(self):
        w, g = self.read(lambda p: p), self.read(lambda p: p.grad)
        w["head"] = w["head"] - w["head"].mean(0)

        # 1. The frame: every weight is multiplied by `scale`, and its gradient divided.
        self.refreshing = self.count % self.refresh_every == 0
        self.count += 1
        scale = self.frame(w) if self.refreshing else self.kept_frame
        w = {name: (1 - self.lr * self.decay) * w[name] * scale[name] for name in w}
        g = {name: g[name] / scale[name] for name in g}

        # 2. The base rule; Adam works in each head's eigenbasis.
        rotated = [name for pair in self.pairs for name in pair]
        update = {}
        for name in w:
            hidden = name.startswith("blocks") and w[name].ndim == 2
            rule = self.rules.setdefault(name, self.hidden_rule() if hidden else Adam())
            if not (name in rotated and isinstance(rule, Adam)):
                update[name] = self.lr * rule(g[name])
        for pair in self.pairs:
            self.step_heads(pair, w, g, update)

        # 3. Back out of the frame, and restore each mode. The frame follows.
        in_frame = {name: w[name] - update[name] for name in w}
        in_frame["head"] = in_frame["head"] - in_frame["head"].mean(0)
        w = {name: in_frame[name] / scale[name] for name in w}
        for norm, up, down in self.units:
            c = ((self.modes[norm, up, down] - self.unit_mode(w, norm, up, down)) / 2).exp()
            w[up], w[down] = w[up] * c[:, None], w[down] / c
        for norm, readers in self.norms.items():
            c = ((self.modes[norm] - self.norm_mode(w, norm)) / 2).exp()
            w[norm] = w[norm] * c
            for name in readers:
                w[name] = w[name] / c
        self.kept_frame = {name: in_frame[name] / w[name] for name in w}
        w["head"] = w["head"] + self.mean_row
        for name, parameter in self.model.named_parameters():
            parameter.data = w[name.removesuffix(".weight")]

    def step_heads(self, pair, w, g, update):
        def rows(name, x):  # the output projection has its heads in its columns
            return x.T if name.endswith("output") else x

        weights = torch.cat([rows(name, w[name]) for name in pair], 1).chunk(self.heads)
        if self.refreshing:
            self.grams[pair] = [head @ head.T for head in weights]
        grams = self.grams[pair]
        basis = torch.block_diag(*[torch.linalg.eigh(gram)[1] for gram in grams])
        for name in pair:
            if isinstance(rule := self.rules[name], Adam):
                if rule.t:
                    change = basis.T @ self.bases[pair]
                    rule.m, rule.v = change @ rule.m, change**2 @ rule.v
                update[name] = self.lr * rows(name, basis @ rule(basis.T @ rows(name, g[name])))
        self.bases[pair] = basis

        updates = torch.cat([rows(name, update[name]) for name in pair], 1).chunk(self.heads)
        horizontal = []
        for u, head, gram in zip(updates, weights, grams, strict=True):
            c, eye = u @ head.T, torch.eye(len(gram), dtype=gram.dtype)
            sylvester = torch.kron(eye, gram) + torch.kron(gram, eye)
            a = torch.linalg.solve(sylvester, (c - c.T).flatten()).view(c.shape)
            vertical = a @ head  # an older Gram matrix leaves its length to a line search
            horizontal.append(u - (u * vertical).sum() / vertical.square().sum() * vertical)
        for name, part in zip(pair, torch.cat(horizontal).chunk(2, 1), strict=True):
            update[name] = rows(name, part)


def log_norm_step(blocks, grads, rules, lr, decay):
    """Two blocks with a channel in each row. `rules` are three Adams: one a block, one shared."""
    blocks = [(1 - lr * decay) * w for w in blocks]
    radii = [w.norm(dim=1, keepdim=True) for w in blocks]
    radial = [(g * w).sum(1, keepdim=True) for g, w in zip(grads, blocks, strict=True)]
    growth = -lr * rules[2]((radial[0] + radial[1]) / 2**0.5)
    stepped = []
    for w, g, r, s, rule in zip(blocks, grads, radii, radial, rules, strict=False):
        u = rule(r * (g - s * w / r**2))
        u = u - (u * w).sum(1, keepdim=True) * w / r**2
        stepped.append(growth.exp() * w - lr * r * u)
    return stepped
