"""A pytest plugin that takes a third off the time of Triton's interpreter, with the same results.

The interpreter redirects every function of ``triton.language`` at each call of a device function.
Once in a launch is enough.
"""

import pytest


@pytest.fixture(autouse=True, scope="session")
def _redirect_once_a_launch():
    try:
        from triton.runtime import interpreter

        redirect, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    except (ImportError, AttributeError):  # The tests are then only slower.
        yield
        return
    done = {}

    def redirect_once(function):
        if id(function.__globals__) not in done:
            done[id(function.__globals__)] = redirect(function)
        return done[id(function.__globals__)]

    def launch_afresh(*args, **kwargs):
        done.clear()
        return launch(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", redirect_once)
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield
