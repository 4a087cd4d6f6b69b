"""Running a worker's tasks and its actor's methods. The native half calls `Worker`."""

import atexit
import collections
import contextlib
import functools
import importlib
import inspect
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from . import _native, _outcomes, _running
from ._handles import IN_GROUP, Description
from ._native import Call
from ._objects import get
from .actor import ActorExit, exit_actor, is_async, methods_of

_FUNCTIONS_KEPT = 1000
_THREADS = "OMP_NUM_THREADS"

Header = dict[str, Any]


@contextlib.contextmanager
def _variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in env}
    os.environ.update(env)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _interrupt(*_: object) -> None:
    # The signal may come after the task that it was meant for has ended.
    if _native.is_cancelled():
        raise KeyboardInterrupt


def _give_gpu_memory_back() -> None:
    """Another process may get the GPU while this one waits for its next task."""
    try:
        sys.modules["torch"].cuda.empty_cache()
    except RuntimeError:
        # After a kernel's fault, every use of the GPU by this process would fail.
        _native.make_task_last()


class Worker:
    def __init__(self, mismatch: str | None) -> None:
        self._mismatch = mismatch
        self._functions: dict[bytes, Callable[..., Any]] = {}
        self._counted_calls = collections.Counter[str]()
        self._instance: Any = None
        self._loops: Any = None
        self._groups: dict[str, str | None] = {}
        self._has_exited = False
        self._threads: int | None = None if _THREADS in os.environ else 0
        signal.signal(signal.SIGINT, _interrupt)

    def _prepare(self, header: Header) -> None:
        if self._mismatch:
            raise RuntimeError(self._mismatch)
        threads = max(1, int(header.get("resources", {}).get("CPU", 1)))
        if self._threads not in (None, threads):
            self._threads, os.environ[_THREADS] = threads, str(threads)

    def _function(self, header: Header) -> Callable[..., Any]:
        key, code = header["key"], header["code"]
        if key not in self._functions:
            with _outcomes.loading():
                function = pickle.loads(code) if type(code) is bytes else get(code)
            # A function that is kept would keep the refs and handles that it has.
            if header.get("has_refs"):
                return function  # type: ignore[no-any-return]
            if len(self._functions) >= _FUNCTIONS_KEPT:
                del self._functions[next(iter(self._functions))]
            self._functions[key] = function
        return self._functions[key]

    def _count_call(self, function: str, max_calls: int) -> None:
        self._counted_calls[function] += 1
        if self._counted_calls[function] >= max_calls:
            _native.make_task_last()

    def run_task(self, call: Call) -> None:
        try:
            header = call.header() or {}
            self._prepare(header)
            if "max_calls" in header:
                self._count_call(*header["max_calls"])
            call.interrupt_on_cancel()
            if "env" in header:
                with _variables(header["env"]):
                    _outcomes.run(call, header, self._function(header))
            else:
                _outcomes.run(call, header, self._function(header))
        except BaseException as error:
            _outcomes.fail(call, error)
        if _running.gpu_ids and "torch" in sys.modules:
            _give_gpu_memory_back()

    def construct(self, call: Call) -> None:
        try:
            header = call.header()
            if header is not None:
                self._prepare(header)
            with _outcomes.loading():
                cls, *values = call.arguments()
                if header is None:
                    cls, header, values = _from_rust(cls, *values)
            _running.actor, _running.exit_actor = header, self._exit
            args, kwargs = _outcomes.split(values, header)

            def make() -> None:
                self._instance = cls(*args, **kwargs)

            described: Description = pickle.loads(header["description"])
            for name, info in described.methods.items():
                self._groups[name] = info.options.get("concurrency_group")
            for at, group in enumerate(described.groups):
                self._groups[f"{IN_GROUP}{at}"] = group
            _running.call.set((header, call.id))
            if is_async(cls):
                from ._loops import Loops

                self._loops = Loops(self._fail)
                self._loops.run_now(make)
            else:
                make()
            call.finish(None)
        except BaseException as error:
            _outcomes.fail(call, error)
        finally:
            _running.call.set(None)

    def _method(self, name: str) -> Any:
        if name == "__ray_ready__":
            return lambda: True
        if name == "__ray_terminate__":
            return exit_actor
        if name == "__ray_call__":
            return lambda fn, /, *args, **kwargs: fn(self._instance, *args, **kwargs)
        instance, cls = self._instance, type(self._instance)
        # An attribute with a method's name does not hide that from the actor's callers.
        is_hidden = name in getattr(instance, "__dict__", ())
        if is_hidden and inspect.isfunction(getattr(cls, name, None)):
            return inspect.getattr_static(cls, name).__get__(instance, cls)
        return getattr(instance, name)

    def run_method(self, name: str, call: Call) -> None:
        try:
            if self._has_exited:
                raise ActorExit
            if name == "__describe__":
                return call.finish(_running.inherited("description"))
            header = call.header() or {}
            method = self._method(header.get("method", name))
            if self._loops:
                self._loops.start(self._groups.get(name), call, header, method)
            else:
                _outcomes.run(call, header, method)
        except BaseException as error:
            self._fail(call, error)

    def _fail(self, call: Call, error: BaseException) -> None:
        if not isinstance(error, ActorExit):
            return _outcomes.fail(call, error)
        call.fail_as_ended(_native.this_actor().name, "it has called exit_actor()")

    def _exit(self) -> None:
        if not self._has_exited:
            self._has_exited = True
            _native.this_actor().stop()
            if self._loops:
                self._loops.cancel_all()

    def stop(self) -> None:
        instance, self._instance = self._instance, None
        if hasattr(instance, "__ray_shutdown__"):
            ended = instance.__ray_shutdown__()
            if inspect.iscoroutine(ended):
                self._loops.await_now(ended)
        del instance
        atexit._run_exitfuncs()
        sys.stdout.flush()


def _from_rust(name: str, arguments: Any) -> tuple[type, Header, list[Any]]:
    """The class, the header and the arguments of a Rust program's spawn."""
    module, _, path = name.partition(":")
    if not path:
        raise ValueError(f"name the class as 'module:Class', and not as {name!r}")
    cls: Any = functools.reduce(
        getattr, path.split("."), importlib.import_module(module)
    )
    cls = getattr(cls, "__ray_actor_class__", cls)
    description = Description(cls.__name__, methods_of(cls), [], 0, True)
    header: Header = {"description": cloudpickle.dumps(description)}
    if isinstance(arguments, dict):
        header["names"], arguments = list(arguments), list(arguments.values())
    elif not isinstance(arguments, list):
        arguments = [] if arguments is None else [arguments]
    return cls, header, arguments
