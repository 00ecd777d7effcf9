"""Stopwatches for host time, device time and wall time. All results are microseconds for one call."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch

Step = Callable[[], object]

_SAMPLES = 3
_SURE = 0.004  # Relative standard error.
_LEAST_ROUNDS = 5
_ROUND_US = 10_000  # What each step gets of a round.
_CYCLES_PER_US = 2000  # Near the fastest clocks; on a slower GPU the wait is only longer.


def _elapsed(step: Step) -> float:
    start = time.perf_counter()
    step()
    return (time.perf_counter() - start) * 1e6


def _low(times: Sequence[float]) -> float:
    """Other processes only ever add time, so a low quantile is steadier than the median."""
    return sorted(times)[len(times) // 5]


def _without_drift(rounds: Sequence[Sequence[float]]) -> np.ndarray:
    times = np.array(rounds)
    speeds = np.median(times / np.median(times, 0), 1, keepdims=True)
    return times / speeds * np.median(speeds)


def _unsure(rounds: Sequence[Sequence[float]]) -> bool:
    """The standard error of a median is about the interquartile range over the root of the count."""
    low, median, high = np.percentile(_without_drift(rounds), [25, 50, 75], axis=0)
    return len(rounds) < 2 * _LEAST_ROUNDS or ((high - low) / median).max() > _SURE * len(rounds) ** 0.5


class Timer:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def wait(self) -> None:
        """For the device to finish. Raises once a kernel has faulted."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def host(self, step: Step, empty: Step) -> tuple[float, float]:
        """The time to issue ``step``, and how much of that a step that does nothing takes too."""
        step(), empty(), step()
        self.wait()
        times: list[float] = []
        while len(times) < 10 or (len(times) < 60 and sum(times) < 4000):
            times.append(_elapsed(step))
            if len(times) % 5 == 0:
                self.wait()  # A full launch queue would make the host wait for the device.
        return _low(times), _low([_elapsed(empty) for _ in range(10)])

    def device_time(self, step: Step, host_us: float, expected_us: float) -> tuple[float, float]:
        """The second best sample, and its relative distance from the best."""
        step()  # New sizes load other library kernels and grow the allocator.
        calls = max(1, min(4, int(200 / max(host_us, expected_us, 1))))
        samples: list[float] = []
        for _ in range(3):  # Another process on the GPU only adds time, so go on until the best two agree.
            if self.device.type == "cuda":
                samples += self._queued(step, calls, host_us)
            else:
                samples += [_elapsed(step) for _ in range(_SAMPLES)]
            best, second = sorted(samples)[:2]
            if second < 1.1 * best + 1:
                break
        return second, (second - best) / second

    def _queued(self, step: Step, calls: int, host_us: float) -> list[float]:
        """The calls queue behind a kernel that spins, so the device never waits for the host."""
        delay_us = 1.3 * _SAMPLES * (calls * host_us + 20) + 100
        for _ in range(3):
            events = [torch.cuda.Event(enable_timing=True) for _ in range(_SAMPLES + 1)]
            self.wait()
            torch.cuda._sleep(int(delay_us * _CYCLES_PER_US))
            events[0].record()
            stayed_ahead = True
            for before, after in pairwise(events):
                for _ in range(calls):
                    step()
                after.record()
                stayed_ahead = stayed_ahead and not before.query()
            self.wait()
            samples = [1e3 * events[i].elapsed_time(events[i + 1]) / calls for i in range(_SAMPLES)]
            if stayed_ahead or min(samples) > 3 * host_us:
                break
            delay_us *= 2.5
        return [max(sample, 0.1) for sample in samples]

    def wall(self, step: Step, calls: int) -> float:
        """Of calls made back to back."""
        self.wait()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        self.wait()
        return (time.perf_counter() - start) * 1e6 / calls

    def rounds(self, steps: Sequence[Step], least_calls: int, seconds: float) -> list[list[float]]:
        """Each step's wall times in short rounds, until their ratios are known or the time is up.

        The orders are Williams's, so that none gains by its place or by the step before it. The host's speed
        drifts, for all steps alike, so each round is scaled to the speed of the median round.
        """
        calls = [max(least_calls, min(1000, round(_ROUND_US / self.wall(step, 2)))) for step in steps]
        rounds: list[list[float]] = []
        zigzag = [(at + 1) // 2 * (1 if at % 2 else -1) for at in range(len(steps))]
        deadline = time.perf_counter() + seconds
        while steps and (len(rounds) < _LEAST_ROUNDS or (time.perf_counter() < deadline and _unsure(rounds))):
            order = [(at + len(rounds) // 2) % len(steps) for at in zigzag][:: -1 if len(rounds) % 2 else 1]
            times = {at: self.wall(steps[at], calls[at]) for at in order}
            rounds.append([times[at] for at in range(len(steps))])
        return _without_drift(rounds).T.tolist() if steps else []

    def walls(self, steps: Sequence[Step]) -> list[float]:
        """A quick wall time for each step. They take turns, so that drift touches all alike."""
        for step in steps:
            step()
        guesses = [self.wall(step, 1) for step in steps]
        times: list[list[float]] = [[] for _ in steps]
        for turn in range(10):
            for step, guess, own in zip(steps, guesses, times, strict=True):
                if turn < 2 or (guess < 2 * min(guesses) and (turn < 4 or guess < 3000)):
                    step()  # The step before has left the processor's caches cold.
                    own.append(self.wall(step, max(2, min(40, int(2500 / guess)))))
        return [_low(own) for own in times]
