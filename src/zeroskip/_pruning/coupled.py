"""A layer's fit in which one output row can make up for another.

With the error E of the weights, it minimises trace(G E H E'), where G is the Fisher information of the
outputs and H the Hessian of the inputs. ADMM's dense solve is a division in the eigenvectors of the two.
"""

from functools import cached_property

import torch
from torch import Tensor

from zeroskip._pruning.solver import Moments, Problem, without_denormals


class CoupledProblem(Problem):
    """`correlation` is G scaled to a unit diagonal, and `importance` is that diagonal."""

    def __init__(
        self, weight: Tensor, moments: Moments, importance: Tensor, overlap: float, correlation: Tensor
    ):
        super().__init__(weight, moments, importance, overlap)
        self._correlation = correlation
        self._row_scale = self.importance.clamp_min(1e-6 * self.importance.mean() + 1e-30).sqrt()

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The two sets of eigenvectors, the products of their eigenvalues, and the goal in those vectors."""
        (row_values, rows), (column_values, columns) = map(_decompose, (self._correlation, self.hessian))
        goal = row_values.unsqueeze(1) * (rows.T @ (self._row_scale * self.goal) @ columns)
        return rows, columns, torch.outer(row_values, column_values), goal

    def _inverse(self, penalty: float) -> Tensor:
        return (self._eigen[2] + penalty).reciprocal_()

    def _relax(self, sparse: Tensor, dual: Tensor, penalty: float, inverse: Tensor) -> Tensor:
        rows, columns, _, goal = self._eigen
        pull = rows.T @ (self._row_scale * (sparse - dual)) @ columns
        dense = rows @ torch.add(goal, pull, alpha=penalty).mul_(inverse) @ columns.T
        return dense.div_(self._row_scale).add_(dual)


def _decompose(matrix: Tensor) -> tuple[Tensor, Tensor]:
    try:
        values, vectors = torch.linalg.eigh(matrix)
    except torch.linalg.LinAlgError:  # Dead channels give many equal eigenvalues, which float32 may not part.
        values, vectors = (part.float() for part in torch.linalg.eigh(matrix.double()))
    return values.clamp_(min=0), without_denormals(vectors)
