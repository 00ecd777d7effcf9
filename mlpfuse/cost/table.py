"""A cost table in memory: what was timed on one GPU, and what failed there."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlpfuse.backends.device import Gpu
from mlpfuse.ir.workload import Workload

#: The row counts at which series are timed. A series ends early where calls get long or large.
ROWS = (8, 512, 4096, 16384, 65536, 2**18, 2**20)
_CAUSES_SHOWN = 6


class TableError(ValueError):
    """A table cannot be found or used. The message names the file, and the field where there is one."""


class Candidate(NamedTuple):
    """One way to run a workload as a single span."""

    workload: Workload
    backend: str
    config: str = ""


@dataclass(frozen=True)
class Series:
    """A candidate's time for one call, in microseconds. In training a call is forward plus backward."""

    rows: tuple[int, ...]
    device_us: tuple[float, ...]
    host_us: float  # Paid for each span.
    fixed_us: float = 0.0  # Host time paid once for a chain, however it is split.
    spread: float = 0.0  # The relative scatter of repeated device timings.
    error: float | None = None  # Relative L2 against float64, of the output and of the gradients.
    gradient_error: float | None = None
    own: bool = False  # Timed for a user's chain. It answers for its shape and is left out of the fit.
    extra: Mapping[str, object] = field(default_factory=dict, compare=False)  # A later release's fields.

    def at(self, rows: int) -> float:
        return interpolate(self.rows, self.device_us, rows)


def interpolate(rows: Sequence[int], times: Sequence[float], at: int) -> float:
    """Log-log between the points, level before the first, and on the last slope after the last."""
    if at <= rows[0]:
        return times[0]
    if at >= rows[-1]:
        slope = times[-1] / rows[-1]
        if len(rows) > 1:
            # Some of the last time is a fixed cost, but noise must not flatten the line.
            slope = min(slope, max((times[-1] - times[-2]) / (rows[-1] - rows[-2]), 0.75 * slope))
        return times[-1] + slope * (at - rows[-1])
    above = bisect.bisect_right(rows, at)
    share = math.log(at / rows[above - 1]) / math.log(rows[above] / rows[above - 1])
    return times[above - 1] * (times[above] / times[above - 1]) ** share


class Aside(NamedTuple):
    """An entry that this release cannot use, kept for the releases that can."""

    section: str  # The list that it belongs in.
    backend: str
    revision: int | None
    line: str  # Its JSON.
    why: str  # Empty once it has been measured again.


@dataclass
class Table:
    gpu: Gpu
    versions: dict[str, str] = field(default_factory=dict)
    revisions: dict[str, int] = field(default_factory=dict)  # Of each fused backend that has entries in use.
    series: dict[Candidate, Series] = field(default_factory=dict)
    failures: dict[Candidate, str] = field(default_factory=dict)
    timed: set[Candidate] = field(default_factory=set)  # Chains timed with their splits; no config.
    source: str = ""  # The file that it was read from.
    aside: set[Aside] = field(default_factory=set)
    extra: dict[str, object] = field(default_factory=dict, compare=False)  # A later release's fields.

    @property
    def note(self) -> str:
        """How much is set aside, and why. Empty where nothing is."""
        counts = Counter(sorted(entry.why for entry in self.aside if entry.why))
        causes = [f"{why} ({count:,})" for why, count in counts.most_common()]
        if len(causes) > _CAUSES_SHOWN:
            causes[_CAUSES_SHOWN - 1 :] = [f"and {len(causes) - _CAUSES_SHOWN + 1} more causes"]
        return f"set aside {counts.total():,} of the table's entries: {', '.join(causes)}" if counts else ""

    def update(self, newer: Table) -> None:
        """Take in the entries of another table of the same revisions, which win where both have one."""
        self.versions.update(newer.versions)
        self.revisions.update(newer.revisions)
        for key in newer.failures:
            self.series.pop(key, None)
        self.failures = {key: why for key, why in self.failures.items() if key not in newer.series}
        self.series.update(newer.series)
        self.failures.update(newer.failures)
        self.timed |= newer.timed
        self.aside |= newer.aside
