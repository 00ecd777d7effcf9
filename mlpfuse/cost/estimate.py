"""The time of any candidate at any row count, from a table."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlpfuse.backends.protocol import Backend
from mlpfuse.cost import features
from mlpfuse.cost.fit import Model, Point, Prediction
from mlpfuse.cost.table import ROWS, Candidate, Series, Table
from mlpfuse.ir.workload import Workload

#: With fewer workloads than this, a backend's series answer for their own shapes only.
FEWEST_WORKLOADS = 6
#: Two timings of one candidate differ by about this share.
DEVICE_NOISE, HOST_NOISE = 0.015, 0.04
#: The standard error of a series that answers for another of the same padded shape.
TWIN_STANDARD_ERROR = 0.05


class Price(NamedTuple):
    """Microseconds for one call, and by how many each may be off."""

    host: float = 0.0
    device: float = 0.0
    host_standard_error: float = 0.0
    device_standard_error: float = 0.0
    fixed: float = 0.0  # Host time that spans share.

    def plus(self, other: Price) -> Price:
        return Price(
            self.host + other.host,
            self.device + other.device,
            self.host_standard_error + other.host_standard_error,
            self.device_standard_error + other.device_standard_error,
            max(self.fixed, other.fixed),
        )

    def scaled(self, host: float, device: float) -> Price:
        factors = (host, device, host, device, 1)
        return Price(*(value * factor for value, factor in zip(self, factors, strict=True)))

    def wall(self, device_only: bool = False, standard_errors: float = 0.0) -> float:
        """The host queues work while the device does it, so the slower of the two sets the pace."""
        device = max(self.device + standard_errors * self.device_standard_error, 0.1 * self.device)
        return (
            device
            if device_only
            else max(self.fixed + self.host + standard_errors * self.host_standard_error, device)
        )


@dataclass(frozen=True)
class Estimate:
    series: Series
    standard_errors: Sequence[float]  # Relative, at each of ROWS.
    host_standard_error: float
    measured: bool

    def price(self, rows: int) -> Price:
        series = self.series
        device = series.at(rows)
        standard_error = self.standard_errors[min(bisect.bisect_left(ROWS, rows), len(ROWS) - 1)]
        if rows > series.rows[-1] and series.device_us[-1] < 100 and series.rows[-1] < ROWS[-2]:
            standard_error += 0.3  # The series ended before time became linear in rows.
        return Price(
            series.host_us,
            device,
            series.host_us * self.host_standard_error,
            device * standard_error,
            series.fixed_us,
        )


def is_never_guessed(workload: Workload) -> bool:
    """The profiled grid holds none of these, and no other block shows what they cost."""
    graph = workload.graph
    unusual = graph.members or graph.cycles or graph.has_cube_encoding
    return graph.is_indexed or bool(unusual) or graph.ragged or graph.mixes_rows


class Estimator:
    """Models are fitted when first needed."""

    def __init__(self, table: Table, backends: Mapping[str, Backend]) -> None:
        self.table, self.backends = table, backends
        self._models: dict[Hashable, Model | None] = {}
        self._twins: dict[Hashable, dict[Hashable, Candidate]] = {}
        self._known: dict[Candidate, Estimate | None] = {}

    def add(self, news: Table) -> None:
        """Take in the timings of the user's own chains. The models stand, as those are not fitted."""
        table = Table(self.table.gpu, source=self.table.source)  # Other threads may be reading the old one.
        table.update(self.table)
        table.update(replace(news, series={key: one for key, one in news.series.items() if one.own}))
        self.table, self._twins, self._known = table, {}, {}

    def estimates(self, candidates: Sequence[Candidate]) -> list[Estimate | None]:
        """None where a candidate failed, or the table has nothing like it. Many at once are quicker."""
        known, groups = self._known, dict[Hashable, list[Candidate]]()
        for candidate in dict.fromkeys(candidates):
            if candidate not in known:
                groups.setdefault(self._group(candidate), []).append(candidate)
        for members in groups.values():
            for candidate, guess in zip(members, self._predict(members), strict=True):
                known[candidate] = self._settle(candidate, guess)
        return [known[candidate] for candidate in candidates]

    @staticmethod
    def _group(candidate: Candidate) -> Hashable:
        workload = candidate.workload
        if not workload.is_chain:
            return "block", candidate.backend, workload.training
        if candidate.backend == "torch":
            single = len(workload.chain.layers) == 1
            return "torch", workload.training, features.family(workload.baseline), single
        return candidate.backend, workload.training, candidate.config == features.GENERATED

    def _members(self, group: Hashable) -> dict[Candidate, Series]:
        """Without the chains that the backend now refuses, whose padding it cannot be asked for."""
        found = {key: series for key, series in self.table.series.items() if self._group(key) == group}
        padded = {key for key in found if key.backend != "torch" and key.workload.is_chain}
        refused = {key for key in padded if self.backends[key.backend].refusal(key.workload, self.table.gpu)}
        return {key: series for key, series in found.items() if key not in refused}

    def _point(self, candidate: Candidate) -> Point:
        workload = candidate.workload
        if not workload.is_chain:
            fused = candidate.backend != "torch"
            precision = workload.precision if fused else workload.baseline
            return Point(
                features.of_block(workload, fused=fused), features.family(precision), candidate.config
            )
        if candidate.backend == "torch":
            return Point(features.of_torch_layer(workload), features.family(workload.baseline), "")
        padded = self.backends[candidate.backend].padded_widths(workload)
        return Point(
            features.of_fused(workload, padded, candidate.config),
            features.family(workload.precision),
            candidate.config,
        )

    def model(self, candidate: Candidate) -> Model | None:
        """That of the candidate's backend. PyTorch has models of single layers and of blocks only."""
        group = self._group(candidate)
        if group not in self._models:
            series = {key: one for key, one in self._members(group).items() if not one.own}
            chain = candidate.workload.graph.chain
            chain_in_torch = candidate.backend == "torch" and chain and len(chain.layers) > 1
            enough = not chain_in_torch and len({key.workload for key in series}) >= FEWEST_WORKLOADS
            self._models[group] = (
                Model(list(map(self._point, series)), list(series.values())) if enough else None
            )
        return self._models[group]

    def _predict(self, members: Sequence[Candidate]) -> list[Prediction | None]:
        model = self.model(members[0])
        if model is None:
            return [None] * len(members)
        points = [self._point(candidate) for candidate in members]
        guesses = model.predict(points)
        return [
            guess if model.covers(point) and not is_never_guessed(candidate.workload) else None
            for candidate, point, guess in zip(members, points, guesses, strict=True)
        ]

    def _shape(self, candidate: Candidate) -> Hashable:
        """Equal for fused candidates that do the same arithmetic."""
        workload = candidate.workload
        layers = tuple((layer.bias, layer.activation.kind) for layer in workload.chain.layers)
        padded = self.backends[candidate.backend].padded_widths(workload)
        return candidate.config, features.family(workload.precision), padded, layers

    def _twin(self, candidate: Candidate) -> Candidate | None:
        group = self._group(candidate)
        if group not in self._twins:
            self._twins[group] = {self._shape(key): key for key in self._members(group)}
        return self._twins[group].get(self._shape(candidate))

    def _settle(self, candidate: Candidate, guess: Prediction | None) -> Estimate | None:
        if candidate in self.table.failures:
            return None
        model = self.model(candidate)
        if series := self.table.series.get(candidate):
            if guess and model and not series.own:
                # A sweep times the host while compilers run, so the fit over all series is the steadier.
                series = replace(series, host_us=guess.host_us, fixed_us=model.fixed_us)
            return Estimate(series, [DEVICE_NOISE + series.spread] * len(ROWS), HOST_NOISE, True)
        if guess is None or model is None:
            return None
        times, standard_errors = guess.device_us, [DEVICE_NOISE + one for one in guess.standard_errors]
        if candidate.workload.is_chain and candidate.backend != "torch" and (twin := self._twin(candidate)):
            # The model says only how the ends differ: their bytes, alignment and casts.
            (theirs,), series = model.predict([self._point(twin)]), self.table.series[twin]
            times = [
                series.at(rows) * a / b for rows, a, b in zip(ROWS, times, theirs.device_us, strict=True)
            ]
            standard_errors = [min(one, TWIN_STANDARD_ERROR + 0.5 * one) for one in standard_errors]
        series = Series(ROWS, tuple(times), guess.host_us, model.fixed_us)
        return Estimate(series, standard_errors, max(HOST_NOISE, min(model.host_standard_error, 0.12)), False)
