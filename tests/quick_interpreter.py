"""A pytest plugin that shortens the work of Triton's interpreter, with the same results."""

import os

import pytest

pytest.register_assert_rewrite("tests.hazards.twins")


@pytest.fixture(autouse=True, scope="session")
def _fewer_programs_add_up_gradients():
    """The interpreter pays for each program, whatever its size. A GPU runs the real size."""
    from mlpfuse.kernels.program import Reduction

    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TRITON_INTERPRET") == "1":
            patch.setattr(Reduction, "block", 512)
            patch.setattr(Reduction.__init__, "__defaults__", (512, Reduction.rows))
        yield


@pytest.fixture(autouse=True, scope="session")
def _redirect_once_a_launch():
    """It redirects all of ``triton.language`` at each call of a device function. Once a launch is enough."""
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
