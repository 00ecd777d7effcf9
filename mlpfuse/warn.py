"""Warnings that a process gives once, however often their cause comes back."""

import warnings

_warned: set[str] = set()


def warn_once(topic: object, message: str) -> None:
    """Only the first message on each topic is given."""
    if str(topic) not in _warned:
        _warned.add(str(topic))
        warnings.warn(f"mlpfuse: {message}", RuntimeWarning, stacklevel=2)


def forget(topic: object) -> None:
    _warned.discard(str(topic))
