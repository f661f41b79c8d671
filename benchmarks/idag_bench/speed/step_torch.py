"""The peer of `idag bench step`: our training steps in plain PyTorch, from the equations.

The settings are our defaults, and the baselines take the same short cuts as ours.
"""

from typing import Any

import torch
from torch.nn import functional as F

from idag_bench.speed.step_cases import LEARNING_RATE, Case, Measured, Weights
from idag_bench.speed.timing import peak_megabytes, time_network
from idag_bench.speed.torch_networks import BACKBONES, DEVICE, Params, Tensor, as_params, linear

_TEMPERATURE, _MOMENTUM, _SPARSITY = 0.07, 0.99, 1e-3
_FISHR_WEIGHT, _FISHR_MOMENTUM, _META_RATE, _INNER_RATE = 1000.0, 0.95, 0.5, 0.01


def _contrastive_loss(unit: Tensor, prototypes: Tensor, y: Tensor) -> Tensor:
    """Contrasts each example with the prototypes and the rest of the batch (lines 17-18)."""
    rows, prototypes = unit.flatten(0, 1), prototypes.expand(unit.shape[1], -1, -1)
    to_prototypes = torch.einsum("bdf,dcf->bdc", unit, prototypes).flatten(0, 1)
    to_batch = (rows @ rows.T).fill_diagonal_(-torch.inf)
    return F.cross_entropy(torch.cat([to_prototypes, to_batch], 1) / _TEMPERATURE, y.flatten())


@torch.no_grad()
def _moving_average(prototypes: Tensor | float, total: Tensor, count: Tensor) -> Tensor:
    kept = _MOMENTUM ** count[..., None]
    return F.normalize(kept * prototypes + (1 - kept) * total / count[..., None], dim=-1)


def _cross_entropy(outputs: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(outputs.flatten(0, 1), y.flatten())


class _Steps:
    """Takes training steps on [batch, domain, ...] tensors.

    Each public method is one algorithm's step, and returns its loss.
    """

    def __init__(self, backbone: str, weights: Weights, dtype: str) -> None:
        self.backbone, self.dtype = BACKBONES[backbone], dtype
        self.order = weights.pop("order").tolist()
        self.p = p = as_params(weights)
        trained = [p[name].requires_grad_() for name in p if not name.endswith((".mean", ".var"))]
        self.optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True)
        self.nu: Tensor = 0.0  # iDAG's prototypes in each domain.
        self.mu: Tensor = 0.0  # Its prototypes over all domains.
        self.variances: Tensor = 0.0  # Fishr's moving average.

    def _features(self, p: Params, x: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.dtype == "bfloat16"):
            return self.backbone(p, x.flatten(0, 1)).float().unflatten(0, x.shape[:2])

    def _risk(self, p: Params, x: Tensor, y: Tensor, domains: Any) -> Tensor:
        outputs = linear(p, "classifier", self._features(p, x[:, domains]))
        return _cross_entropy(outputs, y[:, domains])

    def _descend(self, loss: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def erm(self, x: Tensor, y: Tensor) -> Tensor:
        return self._descend(self._risk(self.p, x, y, slice(None)))

    def idag(self, x: Tensor, y: Tensor) -> Tensor:
        """Takes Algorithm 1's step with λ = 0 and c = 1, on a batch that has every class."""
        p, z = self.p, self._features(self.p, x)
        positive, negative = p["graph.positive"], p["graph.negative"]
        A = positive - negative
        effects = torch.linalg.matrix_exp(A * A)
        h, masked = effects.trace() - len(A), z * effects[-1, :-1].detach()
        members = F.one_hot(y).to(z.dtype)
        raw, unit = F.normalize(z, dim=-1), F.normalize(masked, dim=-1)
        by_domain = torch.einsum("bdc,bdf->dcf", members, raw)
        pooled = torch.einsum("bdc,bdf->cf", members, unit)
        self.nu = nu = _moving_average(self.nu, by_domain, members.sum(0))
        self.mu = mu = _moving_average(self.mu, pooled, members.sum((0, 1)))
        centred = nu.mean(0) - nu.mean((0, 1))
        label_code = centred / centred.square().mean(0).sqrt().clamp(min=1e-6)
        reconstructed = nu @ A[:-1, :-1].T + label_code * A[:-1, -1]
        log_probabilities = linear(p, "prototype_classifier", nu * A[-1, :-1]).log_softmax(-1)
        loss = self._descend(
            _cross_entropy(linear(p, "classifier", masked), y)
            + _contrastive_loss(raw, nu, y)
            + _contrastive_loss(unit, mu, y)
            + (reconstructed - nu).norm(dim=-1).sum()
            - log_probabilities.diagonal(dim1=1, dim2=2).sum()
            + _SPARSITY * (positive + negative).sum()
            + h * h / 2
        )
        for part in (positive, negative):
            part.data.clamp_(min=0).fill_diagonal_(0)
        return loss

    def fishr(self, x: Tensor, y: Tensor) -> Tensor:
        z = self._features(self.p, x)
        outputs, inputs = linear(self.p, "classifier", z), F.pad(z, (0, 1), value=1)
        gradients = outputs.softmax(-1) - F.one_hot(y, outputs.shape[-1])
        first = torch.einsum("bdf,bdo->dfo", inputs, gradients) / len(y)
        second = torch.einsum("bdf,bdo->dfo", inputs**2, gradients**2) / len(y)
        variances = _FISHR_MOMENTUM * self.variances + second - first**2
        self.variances = variances.detach()
        mismatch = (variances - variances.mean(0)).square().mean()
        return self._descend(_cross_entropy(outputs, y) + _FISHR_WEIGHT * mismatch)

    def fish(self, x: Tensor, y: Tensor) -> Tensor:
        before = [weight.detach().clone() for weight in self.p.values()]
        losses = [self._descend(self._risk(self.p, x, y, [domain])) for domain in self.order]
        for weight, old in zip(self.p.values(), before, strict=True):
            weight.data.lerp_(old, 1 - _META_RATE)
        return torch.stack(losses).mean()

    def mldg(self, x: Tensor, y: Tensor) -> Tensor:
        train = self._risk(self.p, x, y, self.order[1:])
        gradients = torch.autograd.grad(train, list(self.p.values()), create_graph=True)
        pairs = zip(self.p.items(), gradients, strict=True)
        adapted = {name: w.add(gradient, alpha=-_INNER_RATE) for (name, w), gradient in pairs}
        test = self._risk(adapted, x, y, self.order[:1])
        return self._descend(train + (test - train) / len(self.order))


def time_step(case: Case, weights: Weights, dtype: str, repeats: int) -> Measured:
    """Times a case's step from our first weights, including the batch's copy to the device."""
    step = getattr(_Steps(case.backbone, weights, dtype), case.algorithm)
    batch, on_gpu = case.random_batch(), DEVICE == "cuda"

    def dispatch() -> float:
        x, y = (torch.from_numpy(batch[name]).to(DEVICE) for name in ("x", "y"))
        return step(x, y.long()).item()

    loss, first, median = time_network(dispatch, repeats)
    peak = peak_megabytes(torch.cuda.max_memory_allocated() if on_gpu else None)
    return Measured(torch.cuda.get_device_name() if on_gpu else "cpu", first, median, peak, loss)
