"""SINGD in NumPy with dense float64 matrices, written from the paper's update alone."""

import itertools

import numpy as np

STRUCTURES = (
    "dense",
    "diagonal",
    "block30diagonal",
    "hierarchical15_15",
    "triltoeplitz",
    "triutoeplitz",
)


def project(structure, matrix):
    dim = len(matrix)
    row, column = np.indices(matrix.shape)
    if structure == "dense":
        return matrix
    if structure == "diagonal":
        return matrix * (row == column)
    if structure == "block30diagonal":
        return matrix * (row // 30 == column // 30)
    if structure == "hierarchical15_15":
        top = min(15, dim)
        bottom = dim - min(15, dim - top)
        counts = np.eye(dim)
        counts[:top, top:] = counts[bottom:, top:bottom] = 2
        counts[:top, :top] = counts[bottom:, bottom:] = 1
        return matrix * counts
    means = np.array([np.diagonal(matrix, k).mean() * (2 if k else 1) for k in range(dim)])
    return {"triltoeplitz": np.tril, "triutoeplitz": np.triu}[structure](means[abs(row - column)])


def patches(image, window, strides, dilation, padding, groups):
    """`[examples, positions, channels x window]`, one element at a time."""
    image = np.pad(image, [(0, 0), *padding, (0, 0)])
    image = image.reshape(*image.shape[:-1], groups, -1).mean(-2)
    sides = zip(image.shape[1:-1], window, strides, dilation, strict=True)
    corners = [range(0, size - (width - 1) * gap, stride) for size, width, stride, gap in sides]
    found = [
        [
            image[:, *(np.array(corner) + np.array(offset) * dilation), channel]
            for channel in range(image.shape[-1])
            for offset in np.ndindex(*window)
        ]
        for corner in itertools.product(*corners)
    ]
    return np.moveaxis(np.array(found), -1, 0)


class DenseSINGD:
    """The preconditioner of one layer."""

    def __init__(
        self,
        damping=1e-3,
        alpha1=0.5,
        update_every=10,
        lr_cov=1e-2,
        structures=("dense", "dense"),
        kfac_approx="expand",
        loss_average="batch",
        kfac_like=False,
        normalize_lr_cov=False,
    ):
        vars(self).update(locals())
        self.count = 0

    def step(self, a, g, gradient, weight=None):
        """`a` and `g` are `[examples, positions, features]`; `a` has its column of ones."""
        if self.count == 0:
            self.factors = [np.eye(a.shape[-1]), np.eye(g.shape[-1])]
            self.momenta = [0.0, 0.0]
        if self.count % self.update_every == 0:
            self._refresh(a, g, weight)
        self.count += 1
        k, c = self.factors
        return k @ k.T @ gradient @ c @ c.T

    def _refresh(self, a, g, weight):
        n = {None: 1, "batch": len(a), "batch+sequence": len(a) * a.shape[1]}[self.loss_average]
        n = n if weight is None else weight
        if self.kfac_approx == "reduce":
            a, g = a.mean(1), g.sum(1)
        a, g = a.reshape(-1, a.shape[-1]), g.reshape(-1, g.shape[-1])
        moments = [a.T @ a / len(a), n * g.T @ g]
        sides = list(zip(self.structures, self.factors, moments, strict=True))
        curvatures = [project(structure, f.T @ moment @ f) for structure, f, moment in sides]
        squares = [project(structure, f.T @ f) for structure, f, _ in sides]
        alpha1 = 0.0 if self.kfac_like else self.alpha1
        share = (1 - alpha1) / 2 if self.normalize_lr_cov else 0.5

        def trace(matrix):
            return 1.0 if self.kfac_like else np.diagonal(matrix).mean()

        for own, other in [(0, 1), (1, 0)]:
            factor = self.factors[own]
            pull = trace(curvatures[other]) * curvatures[own] - np.eye(len(factor))
            pull += self.damping * trace(squares[other]) * squares[own]
            momentum = self.momenta[own] = alpha1 * self.momenta[own] + share * pull
            rate = self.lr_cov(self.count) if callable(self.lr_cov) else self.lr_cov
            if self.normalize_lr_cov == "spectral":
                rate /= max(1, np.linalg.norm(momentum, 2))
            elif self.normalize_lr_cov:
                rate /= max(1, abs(momentum).max())
            self.factors[own] = factor - rate * factor @ momentum
