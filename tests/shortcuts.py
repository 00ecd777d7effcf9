"""Ways to shorten the work of Triton's interpreter, with the same results. They do nothing on a GPU.

``python -m tests.shortcuts SCRIPT ARGUMENTS`` runs a script with them.
"""

import contextlib
import dataclasses
import functools
import gc
import os
import runpy
import sys
from unittest.mock import patch

from threadpoolctl import threadpool_limits


def interpreting():
    return os.environ.get("TRITON_INTERPRET") == "1"


@contextlib.contextmanager
def taken(*, fewer_programs=True):
    with contextlib.ExitStack() as stack:
        if interpreting():
            # Most of what the interpreter and the imports allocate is no garbage that needs the collector.
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(50_000)
            for shortcut in _OF_TRITON:
                # Without the private names that one needs, the tests are only slower.
                with contextlib.suppress(ImportError, AttributeError):
                    for change in shortcut():
                        stack.enter_context(change)
            for change in _fewer_programs_add_up_gradients() if fewer_programs else ():
                stack.enter_context(change)
            stack.enter_context(threadpool_limits(1, "blas"))  # Idle threads spin after each small product.
        yield


def _fewer_programs_add_up_gradients():
    """The interpreter pays for each program, whatever its size. A GPU runs the real size."""
    from mlpfuse.schedule.program import Reduction

    return [
        patch.object(Reduction, "block", 512),
        patch.object(Reduction.__init__, "__defaults__", (512, Reduction.rows)),
    ]


def _redirect_once_a_launch():
    """It redirects all of ``triton.language`` at each call of a device function. Once a launch is enough."""
    from triton.runtime import interpreter

    redirect, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def redirect_once(function):
        if id(function.__globals__) not in done:
            done[id(function.__globals__)] = redirect(function)
        return done[id(function.__globals__)]

    def launch_afresh(*args, **kwargs):
        done.clear()
        return launch(*args, **kwargs)

    return [
        patch.object(interpreter, "_patch_lang", redirect_once),
        patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
    ]


def _list_builtins_once():
    """To redirect a module, it searches all of its members for the same few."""
    from triton.language.core import is_builtin
    from triton.runtime import interpreter

    redirect = interpreter._patch_attr

    @functools.cache
    def names(owner):
        return [name for name in dir(owner) if is_builtin(getattr(owner, name, None))]

    def redirect_builtins(owner, *rest):
        for name in names(owner):
            if is_builtin(member := getattr(owner, name)):
                redirect(owner, name, member, *rest)

    return [patch.object(interpreter, "_patch_builtin", redirect_builtins)]


def _no_unread_overflow_checks():
    """It repeats each integer sum and product in 64 bits, for an assertion that only ``debug`` makes."""
    from triton.runtime.interpreter import interpreter_builder as builder

    options = builder.options
    if options.debug or not options.sanitize_overflow:
        return []
    return [patch.object(builder, "options", dataclasses.replace(options, sanitize_overflow=False))]


def _describe_each_type_once():
    """For each value that it makes, it checks and names a shape, and builds a table of NumPy's dtypes."""
    import triton.language as tl
    from triton.runtime import interpreter

    make_type, make_tensor, to_numpy = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    types, tensors, dtypes = {}, {}, {}

    def init_type(self, element_ty, shape):
        # By their text, which tells 1 from 1.0 and a plain size from a constexpr.
        key = element_ty.name, type(shape), *map(repr, shape)
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element_ty)

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = to_numpy(type)
        return dtypes[type.name]

    return [
        patch.object(tl.block_type, "__init__", init_type),
        patch.object(tl.tensor, "__init__", init_tensor),
        patch.object(interpreter, "_get_np_dtype", numpy_dtype),
    ]


_OF_TRITON = (
    _redirect_once_a_launch,
    _list_builtins_once,
    _no_unread_overflow_checks,
    _describe_each_type_once,
)


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    with taken():
        runpy.run_path(sys.argv[0], run_name="__main__")
