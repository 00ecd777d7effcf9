"""One line on a terminal while a call waits for kernels."""

from __future__ import annotations

import contextlib
import math
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TextIO

QUIET_SECONDS = 2.0
#: Waits that follow one another this closely are one wait to the user.
_GAP_SECONDS = 1.0
_TICK_SECONDS = 0.25

_showing = threading.Lock()
_began = _ended = -math.inf


def _show(terminal: TextIO, text: str, over: threading.Event) -> None:
    width = 0
    while True:
        if (seconds := time.monotonic() - _began) > QUIET_SECONDS:
            line = f"mlpfuse: {seconds:.0f} s, {text}"[: shutil.get_terminal_size().columns - 1]
            print("\r" + line, end="", file=terminal, flush=True)
            width = len(line)
        if over.wait(_TICK_SECONDS):
            break
    if width:
        print("\r" + " " * width, end="\r", file=terminal, flush=True)


def _on_terminal() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # A script's own logger, or a closed file.
        return sys.stderr.isatty()
    return False


@contextlib.contextmanager
def waiting(activity: str, widths: Sequence[int]) -> Iterator[None]:
    """The line is gone afterwards. Logs and pipes get none."""
    global _began, _ended
    if not (_on_terminal() and _showing.acquire(blocking=False)):
        yield
        return
    if time.monotonic() - _ended > _GAP_SECONDS:
        _began = time.monotonic()
    over, text = threading.Event(), f"{activity} {'-'.join(map(str, widths))}"
    ticker = threading.Thread(target=_show, args=(sys.stderr, text, over), name="mlpfuse-progress")
    try:
        ticker.start()
        yield
    finally:
        over.set()
        _ended = time.monotonic()
        _showing.release()
        ticker.join()
