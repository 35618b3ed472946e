"""The least-squares fit of one layer under a sparsity pattern.

It minimises |W x - y|^2 over the samples, plus a ridge towards the original weights, by ADMM: a dense solve
with the Hessian and a projection onto the pattern take turns. The penalty that ties the two starts weak, so
that the mask can move freely, and grows until the mask settles.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from zeroskip._pruning.masks import Selector, Target

_PENALTIES = tuple(0.1 * 20 ** (stage / 6) for stage in range(7))
_STEPS_PER_PENALTY = 4
_SUPPORT_PENALTY = 0.5
_LEAST_RIDGE = 0.01
_GRAM_BLOCK = 384
_SMALLEST = 2.0**-23
"""No kept weight is smaller, or a cast to float16 would punch holes in the pattern."""


class Moments:
    """The means and covariances of a layer's inputs, and their covariance with its targets.

    Without `centred` the means count as zero, for a layer that has no bias to absorb them.
    """

    def __init__(self, centred: bool):
        self.centred = centred
        self.count = 0

    def add(self, x: Tensor, y: Tensor) -> None:
        """`x` is [samples, inputs] and `y` is [samples, outputs]."""
        if not self.count:
            # Sums are taken around the first mean: large offsets would cancel badly in float32.
            self._origin = x.mean(0) * self.centred, y.mean(0) * self.centred
            self._x, self._y = torch.zeros_like(x[0]), torch.zeros_like(y[0])
            self._xx, self._yx = x.new_zeros(x.shape[1], x.shape[1]), x.new_zeros(y.shape[1], x.shape[1])
        x, y = x - self._origin[0], y - self._origin[1]
        self.count += len(x)
        self._x += x.sum(0)
        self._y += y.sum(0)
        self._yx.addmm_(y.T, x)
        block = max(_GRAM_BLOCK, x.shape[1] // 8)
        for start in range(0, x.shape[1], block):  # The upper triangle is enough.
            self._xx[start : start + block, start:].addmm_(x[:, start : start + block].T, x[:, start:])

    def covariances(self) -> tuple[Tensor, Tensor]:
        x, y = self._x / self.count * self.centred, self._y / self.count * self.centred
        xx = self._xx.triu().add_(self._xx.triu(1).T).div_(self.count)
        return xx.addr_(x, x, alpha=-1), (self._yx / self.count).addr_(y, x, alpha=-1)

    def offset(self, weight: Tensor) -> Tensor:
        """The bias that goes with `weight`."""
        return self._origin[1] + self._y / self.count - weight @ (self._origin[0] + self._x / self.count)


class Problem:
    """One layer's fit, with each input scaled to unit variance.

    `importance` weighs the output rows. It takes `overlap` samples to tell as much as one independent one.
    """

    def __init__(self, weight: Tensor, moments: Moments, importance: Tensor, overlap: float):
        hessian, cross = moments.covariances()
        variance = hessian.diagonal().clamp_(min=0)
        # The floor keeps dead inputs finite; the ridge then leaves their weights as they were.
        self.scale = (variance + 1e-3 * variance.mean()).sqrt()
        self.scale = torch.where(self.scale > 1e-15, self.scale, 1.0)
        # Few samples for many inputs call for more trust in the original weights.
        ridge = _LEAST_RIDGE + overlap * weight.shape[1] / moments.count
        self.support = weight != 0
        self.start = without_denormals(weight * self.scale)
        self.hessian = without_denormals(hessian.div_(self.scale).div_(self.scale.unsqueeze(1)))
        self.hessian.diagonal().add_(ridge)
        self.hessian /= 1 + ridge
        self.goal = without_denormals((cross / self.scale + ridge * self.start) / (1 + ridge))
        self.importance = (importance / importance.max().clamp_min(1e-30)).unsqueeze(1)

    def scores(self, scaled: Tensor | None = None) -> Tensor:
        return (self.start if scaled is None else scaled).square().mul_(self.importance)

    def reorder(self, columns: Tensor) -> None:
        self.scale, self.hessian = self.scale[columns], self.hessian[columns][:, columns]
        self.support, self.start, self.goal = (m[:, columns] for m in (self.support, self.start, self.goal))

    def solve_dense(self) -> Tensor:
        return self._weight(torch.cholesky_solve(self.goal.T, self._factor(0.0)).T, self.support)

    def solve_on_support(self) -> Tensor:
        """The refitted weight, whose zeros stay. It takes a few steps of ADMM from the weight as it is."""
        if self.support.all():
            return self.solve_dense()
        sparse, inverse = self.start, self._inverse(_SUPPORT_PENALTY)
        dual = torch.zeros_like(sparse)
        for _ in range(_STEPS_PER_PENALTY):
            dense = self._relax(sparse, dual, _SUPPORT_PENALTY, inverse)
            sparse = dense * self.support
            dual = dense - sparse
        return self._weight(sparse, self.support)

    def inverse_factor(self, order: Tensor) -> Tensor:
        """The upper Cholesky factor of the inverse Hessian, with the columns in this order."""
        lower = self._factor(0.0, order.flip(0))
        identity = torch.eye(len(order), device=order.device)
        return without_denormals(torch.linalg.solve_triangular(lower, identity, upper=False)).flip(0, 1)

    def solve(self, target: Target, channels: int, time_limit: float) -> Tensor:
        """The pruned and refitted weight. Zeros that the weight already had are not filled in."""
        selector = Selector(self.scores(), target, channels, time_limit / (len(_PENALTIES) - 1))
        allowed = selector.whole_vectors(self.support)
        sparse, dual = self.start, torch.zeros_like(self.start)
        for stage, penalty in enumerate(_PENALTIES):
            is_last = stage == len(_PENALTIES) - 1
            inverse = self._inverse(penalty)
            dual *= _PENALTIES[max(0, stage - 1)] / penalty
            for step in range(_STEPS_PER_PENALTY):
                dense = self._relax(sparse, dual, penalty, inverse)
                scores = self.scores(dense * allowed)
                if step == 0 and stage > 0 and not is_last:
                    selector.regroup(scores)
                    allowed = selector.whole_vectors(self.support)
                if not is_last or step < _STEPS_PER_PENALTY // 2:
                    kept = selector.select(scores) & allowed
                sparse = dense * kept
                dual = dense - sparse
        return self._weight(sparse, kept)

    def sweep(self, ladders: Sequence[Sequence[Selector]]) -> Iterator[Tensor]:
        """Quick, rough solutions. Each ladder rises in sparsity, and each rung starts from the one below."""
        steps = [(penalty, self._inverse(penalty)) for penalty in (0.3, 1.0)]
        for ladder in ladders:
            sparse, slope = self.start, torch.zeros_like(self.start)
            for selector in ladder:
                for penalty, inverse in steps:
                    for _ in range(2):
                        dense = self._relax(sparse, slope / penalty, penalty, inverse)
                        sparse = dense * selector.select(self.scores(dense))
                        slope = (dense - sparse) * penalty
                yield sparse / self.scale

    def _weight(self, scaled: Tensor, kept: Tensor) -> Tensor:
        return with_zeros(scaled / self.scale, ~kept)

    def _relax(self, sparse: Tensor, dual: Tensor, penalty: float, inverse: Tensor) -> Tensor:
        return torch.addmm(dual, torch.add(self.goal, sparse - dual, alpha=penalty), inverse)

    def _inverse(self, penalty: float) -> Tensor:
        return without_denormals(torch.cholesky_inverse(self._factor(penalty)))

    def _factor(self, penalty: float, order: Tensor | None = None) -> Tensor:
        shifted = self.hessian.clone() if order is None else self.hessian[order][:, order]
        shifted.diagonal().add_(penalty)
        factor, failed = torch.linalg.cholesky_ex(shifted)
        if failed:  # Rounding, under TF32 above all, can leave a singular Hessian a little indefinite.
            shifted.diagonal().add_(1e-3 * len(shifted) ** 0.5 + 0.1)
            return torch.linalg.cholesky(shifted)
        return factor


def with_zeros(weight: Tensor, zeros: Tensor) -> Tensor:
    """Zero exactly where `zeros` says, in float16 too."""
    return weight.abs().clamp_(min=_SMALLEST).copysign_(weight).masked_fill_(zeros, 0)


def without_denormals(matrix: Tensor) -> Tensor:
    """Trained networks hold dead weights near 1e-20, and their products slow a CPU down a hundredfold."""
    size = matrix.abs()
    return matrix.masked_fill_(size < 1e-9 * size.max(), 0)
