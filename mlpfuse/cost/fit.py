"""A model of one backend's timings: physical terms first, then a correction from the nearest series."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from mlpfuse.cost.features import Features
from mlpfuse.cost.table import ROWS, Series

Array = NDArray[np.float64]

_ROWS = np.array(ROWS, dtype=float)
#: The share of a residual that no neighbour explains.
_NUGGET = 0.1
#: Spreads weight over terms that the table cannot tell apart.
_RIDGE = 0.03
_FAMILIES = ("half", "tf32", "fp32")

_blas_lock = threading.Lock()
_thread_pools = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """On a busy machine BLAS threads wait on each other, and a fit of a quarter second takes minutes."""
    with _blas_lock, _thread_pools().limit(limits=1, user_api="blas"):
        yield


class Point(NamedTuple):
    """A candidate, as the model sees it."""

    features: Features
    family: str
    config: str


class Prediction(NamedTuple):
    device_us: list[float]  # At each of ROWS.
    standard_errors: list[float]  # Relative standard errors.
    host_us: float


def nonnegative(terms: Array, weights: Array, ridge: float = 1e-4) -> Array:
    """The coefficients, none negative, that bring ``terms @ coefficients`` nearest to 1."""
    scale = np.linalg.norm(terms * weights[:, None], axis=0) + 1e-30
    design = terms * weights[:, None] / scale
    gram, target = design.T @ design + ridge * np.eye(len(scale)), design.T @ weights
    found, free = np.zeros(len(scale)), np.zeros(len(scale), dtype=bool)
    for _ in range(3 * len(scale)):  # Lawson and Hanson's active sets; SciPy is too large to need for this.
        gradient = np.where(free, 0, target - gram @ found)
        if gradient.max() < 1e-9:
            break
        free[gradient.argmax()] = True
        while True:
            trial = np.zeros_like(found)
            trial[free] = np.linalg.solve(gram[np.ix_(free, free)], target[free])
            if not (negative := free & (trial < 0)).any():
                break
            found += (found[negative] / (found - trial)[negative]).min() * (trial - found)
            free &= found > 1e-12
        found = trial
    return found / scale


def _robust(terms: Array, times: Array, ridge: float = 1e-4) -> Array:
    """In relative error, with less weight on outliers such as kernels that spill registers."""
    weights = np.ones(len(times))
    for _ in range(3):
        coefficients = nonnegative(terms / times[:, None], weights, ridge)
        ratio = np.maximum(terms @ coefficients / times, 1e-3)
        weights = 1 / np.sqrt(ratio * np.maximum(1, np.abs(np.log(ratio)) / 0.2))
    return coefficients


class Model:
    @_on_one_thread()
    def __init__(self, points: Sequence[Point], series: Sequence[Series]) -> None:
        self.parts = sorted({part for point in points for part in point.config.split("+")})
        self.latency_terms = max(4, len(points) // 6)  # Few series cannot support many.
        self.seen = {(point.family, point.config.rpartition("+")[2]) for point in points}
        times = np.array([[one.at(rows) for rows in ROWS] for one in series])
        hosts = np.array([max(one.host_us, 0.1) for one in series])
        self.fixed_us = float(np.median([one.fixed_us for one in series]))
        self.tags, self.places = self._tags(points), np.array([p.features.place for p in points], dtype=float)
        #: By family, the least time in which any series takes one row through one weight.
        self.best_pace: dict[str, float] = {}
        for point, longest in zip(points, times[:, -1], strict=True):
            if point.features.weights:
                pace = longest / (ROWS[-1] * point.features.weights)
                self.best_pace[point.family] = min(pace, self.best_pace.get(point.family, pace))

        latency, per_row, host = self._terms(points, self.tags)
        flat = np.hstack([np.repeat(latency, len(ROWS), 0), np.kron(per_row, _ROWS[:, None])])
        self.latency, self.per_row = np.split(_robust(flat, times.ravel(), _RIDGE), [latency.shape[1]])
        self.host = _robust(host, hosts)
        self.host_standard_error = 1.25 * float(
            np.abs(np.log(hosts / self._positive(host @ self.host))).mean()
        )

        # A Gaussian process on what the terms leave unexplained, scaled by its own leave-one-out errors.
        residuals = np.log(times / self._device(latency, per_row))
        self.inverse = np.linalg.inv(self._likeness(self.tags, self.places) + _NUGGET * np.eye(len(points)))
        self.dual_weights = self.inverse @ residuals
        precision = np.diag(self.inverse)[:, None]
        held_out = self.dual_weights / precision
        self.scale = 1.25 * np.abs(held_out * np.sqrt(precision)).mean(0)

    def covers(self, point: Point) -> bool:
        """Whether this precision was timed with the last part of the config, which names the method."""
        return (point.family, point.config.rpartition("+")[2]) in self.seen

    @_on_one_thread()
    def predict(self, points: Sequence[Point]) -> list[Prediction]:
        tags = self._tags(points)
        latency, per_row, host = self._terms(points, tags)
        near = self._likeness(tags, np.array([point.features.place for point in points], dtype=float))
        times = self._device(latency, per_row) * np.exp(near @ self.dual_weights)
        # On layers wider than any that were timed, the terms alone can outrun the tensor cores.
        least = [point.features.weights * self.best_pace.get(point.family, 0) for point in points]
        times = np.maximum(times, np.outer(least, _ROWS))
        unknown = np.sqrt(np.maximum(1 - ((near @ self.inverse) * near).sum(1), 0) + _NUGGET)
        standard_errors = unknown[:, None] * self.scale
        hosts = self._positive(host @ self.host)
        return list(map(Prediction, times.tolist(), standard_errors.tolist(), hosts.tolist()))

    @staticmethod
    def _positive(times: Array) -> Array:
        return np.maximum(times, 0.1)

    def _device(self, latency: Array, per_row: Array) -> Array:
        return self._positive((latency @ self.latency)[:, None] + np.outer(per_row @ self.per_row, _ROWS))

    def _tags(self, points: Sequence[Point]) -> Array:
        """Flags for the precision, then for each part of the config's name."""
        flags = [
            [point.family == name for name in _FAMILIES] + [part in parts for part in self.parts]
            for point in points
            for parts in [point.config.split("+")]
        ]
        return np.array(flags, dtype=float)

    def _terms(self, points: Sequence[Point], tags: Array) -> tuple[Array, Array, Array]:
        """Each precision and each config adds its own multiple of every term."""
        latency, per_row, host = (np.array([p.features[i] for p in points], dtype=float) for i in range(3))
        used = tags if len(self.parts) > 1 else tags[:, : len(_FAMILIES)]

        def spread(terms: Array, flags: Array) -> Array:
            return np.hstack([terms, (flags[:, :, None] * terms[:, None, :]).reshape(len(terms), -1)])

        return spread(latency[:, : self.latency_terms], used), spread(per_row, used), np.hstack([host, tags])

    def _likeness(self, tags: Array, places: Array) -> Array:
        """Between these points and the fitted ones, from 0 to 1."""
        squares = (places**2).sum(1)[:, None] + (self.places**2).sum(1) - 2 * places @ self.places.T
        distance = np.sqrt(3 * np.maximum(squares, 0))
        split = len(_FAMILIES)
        same_family = tags[:, :split] @ self.tags[:, :split].T
        ours, theirs = (flags[:, split:] for flags in (tags, self.tags))
        shared = ours @ theirs.T / np.sqrt(np.maximum(np.outer(ours.sum(1), theirs.sum(1)), 1))
        return (1 + distance) * np.exp(-distance) * (0.3 + 0.7 * same_family) * (0.4 + 0.6 * shared**2)
