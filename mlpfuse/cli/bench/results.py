"""What the benchmark finds, in the shape that ``--json`` writes."""

from __future__ import annotations

from typing import Any, NotRequired, TypedDict

from mlpfuse.cli.bench.peers import OwnOptions

#: Suffixes of the timings. Handing a backward to autograd's own thread can cost more than a chain's kernels,
#: so its training is timed that way, which is the default, and also on the calling thread.
THREADINGS = ("", "_one_thread")


class Figures(TypedDict, total=False):
    """One contestant's. The last three come with each of ``THREADINGS`` that was timed."""

    failure: str
    warning: str
    first_step_s: float | None
    timed_kernels: bool
    error: float
    gradient_error: float | None
    peak_bytes: int
    chains: list[dict[str, object]]
    us: float
    spread: float
    samples_us: list[float]


Results = dict[str, Figures]  # By contestant.
Line = dict[str, Any]  # A job's fields, its "results", and their ratios.


class Record(TypedDict):
    card: dict[str, object]
    options: OwnOptions
    lines: list[Line]
    versions: dict[str, str | None]
    ceilings: NotRequired[dict[str, float]]
