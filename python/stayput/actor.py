"""Classes whose instances are actors."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import cloudpickle

from . import _calls, _native, _options, _pickling, _running, _session
from ._handles import IN_GROUP, ActorHandle, ActorMethod, Description, MethodInfo

__all__ = [
    "ActorClass",
    "ActorClassInheritanceException",
    "ActorHandle",
    "ActorMethod",
    "exit_actor",
    "get_actor",
    "kill",
    "method",
]

F = TypeVar("F", bound=Callable[..., Any])

_ASYNC_CONCURRENCY = 1000
_BUILT_IN = {
    "__ray_ready__": MethodInfo((), False, {}),
    "__ray_terminate__": MethodInfo((), False, {"max_task_retries": 0}),
    "__ray_call__": MethodInfo(
        _calls.parameters_of(lambda fn, /, *args, **kwargs: None, False), False, {}
    ),
}


class ActorClassInheritanceException(TypeError):
    """A class has an actor class as its base."""


class ActorExit(BaseException):
    """What `exit_actor` raises."""


def method(function: Any = None, /, **options: Any) -> Any:
    """Gives a method options, such as `num_returns` and `concurrency_group`."""
    options = _options.checked(options, _options.METHOD, "a method")

    def decorate(function: F) -> F:
        vars(getattr(function, "__func__", function))["_stayput_options"] = options
        return function

    return decorate if function is None else decorate(function)


def methods_of(cls: type) -> dict[str, MethodInfo]:
    methods = dict(_BUILT_IN)
    for name in dir(cls):
        function = getattr(cls, name, None)
        is_python = inspect.isfunction(function) or inspect.ismethod(function)
        if (
            callable(function)
            and name.isidentifier()
            and (is_python or hasattr(function, "__wrapped__"))
        ):
            is_static = isinstance(inspect.getattr_static(cls, name), staticmethod)
            has_self = not is_static and not inspect.ismethod(function)
            methods[name] = MethodInfo(
                _calls.parameters_of(function, has_self),
                _calls.is_generator(function),
                getattr(function, "_stayput_options", {}),
            )
    return methods


def is_async(cls: type) -> bool:
    tests = inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return any(test(getattr(cls, name, None)) for name in dir(cls) for test in tests)


@dataclasses.dataclass
class _Spawn:
    """The options of a spawn, as the native half reads them."""

    type_name: str
    lanes: list[tuple[str, int, int]]
    methods: list[tuple[str, int]]
    needs: _native.Needs
    env: list[tuple[str, str]]
    name: str | None
    namespace: str | None
    get_if_exists: bool
    is_detached: bool
    max_restarts: int
    mailbox_limit: int
    has_stop_hook: bool


def _is_ordered(on_loop: bool, options: Mapping[str, Any]) -> bool:
    is_concurrent = on_loop or options.get("max_concurrency", 1) > 1
    is_ordered = not options.get("allow_out_of_order_execution", is_concurrent)
    if is_ordered and is_concurrent:
        raise ValueError(
            "an async or threaded actor runs its calls in any order; leave out "
            "allow_out_of_order_execution=False"
        )
    return is_ordered


def _lanes(
    on_loop: bool, methods: Mapping[str, MethodInfo], options: Mapping[str, Any]
) -> tuple[list[tuple[str, int, int]], list[tuple[str, int]]]:
    """Each lane with its limit and its threads, and each method with its lane."""
    limit = options.get("max_concurrency", _ASYNC_CONCURRENCY if on_loop else 1)
    groups: dict[str, int] = options.get("concurrency_groups", {})
    if not all(isinstance(it, int) and it > 0 for it in groups.values()):
        raise ValueError("each of concurrency_groups needs a limit of 1 or more")
    lanes = [("default", limit if on_loop else 1, 1)]
    lanes += [(name, it, 1 if on_loop else it) for name, it in groups.items()]
    place: dict[str | None, int] = {name: at + 1 for at, name in enumerate(groups)}
    routes = [(f"{IN_GROUP}{at}", at + 1) for at in range(len(groups))]
    place[None] = 0
    if limit > 1 and not on_loop:
        place[None] = len(lanes)
        lanes.append(("threads", limit, limit))
    for name, info in methods.items():
        group = info.options.get("concurrency_group")
        if group not in place:
            raise ValueError(f"{name} is in {group!r}, which concurrency_groups lacks")
        routes.append((name, place[group]))
    return lanes, routes


class ActorClass:
    """What `remote` makes of a class."""

    def __init__(self, cls: Any, options: Any, *class_body: Any) -> None:
        if class_body:
            raise ActorClassInheritanceException(
                f"{cls} cannot inherit from an actor class; inherit from the plain "
                "class, and give the subclass to remote()"
            )
        self.__ray_actor_class__ = cls
        self._default_options: dict[str, Any] = options
        self.__name__, self.__doc__ = cls.__name__, cls.__doc__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__ray_actor_class__, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self.__ray_actor_class__)})

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"Actors cannot be instantiated directly; use {self.__name__}.remote()"
        )

    def options(self, **options: Any) -> "ActorClass":
        if "concurrency_groups" in options:
            raise ValueError(
                "Setting 'concurrency_groups' is not supported in '.options()'."
            )
        options = {**self._default_options, **options}
        checked = _options.checked(options, _options.ACTOR, "actors")
        return ActorClass(self.__ray_actor_class__, checked)

    def _remote(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> ActorHandle:
        return self.options(**options).remote(*args, **kwargs or {})

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle:
        """Starts an actor, and does not wait for it. Calls to it do."""
        _session.current()
        cls, options = self.__ray_actor_class__, self._default_options
        methods, on_loop = methods_of(cls), is_async(cls)
        if "__init__" in methods or cls.__init__ is object.__init__:
            parameters = methods["__init__"].parameters if "__init__" in methods else ()
            _calls.Signature(parameters).check(args, kwargs)
        pickled, beside = _pickling.dump(cls)
        _calls.check_size(f"The actor {cls.__name__}", pickled)

        is_detached = options.get("lifetime") == "detached"
        name = options.get("name", os.urandom(8).hex() if is_detached else None)
        if name == "":
            raise ValueError("Actor name cannot be an empty string.")
        if name is None and options.get("get_if_exists"):
            raise ValueError("get_if_exists needs the actor's name")
        # As in Ray, one that asks for any resource but memory takes a CPU too.
        asks = options.get("num_gpus") or options.get("resources")
        needs, header = _options.placed(options, default_cpus=1 if asks else 0)
        groups = list(options.get("concurrency_groups", {}))
        retries = options.get("max_task_retries", 0)
        described = Description(
            cls.__name__, methods, groups, retries, _is_ordered(on_loop, options)
        )
        description = cloudpickle.dumps(described)
        header |= {"description": description, "name": name or "", "names": [*kwargs]}
        env = {**header.get("env", {}), _session.WORKER_VARIABLE: "1"}
        spawn = _Spawn(
            cls.__name__,
            *_lanes(on_loop, methods, options),
            needs,
            list(env.items()),
            name,
            options.get("namespace") if name else None,
            options.get("get_if_exists", False),
            is_detached,
            _options.limit(options.get("max_restarts", 0)),
            _options.limit(options.get("max_pending_calls") or -1),
            "__ray_shutdown__" in methods,
        )
        code = _pickling.Pickled(pickled, beside)
        native = _native.Handle.spawn(spawn, header, (code, *args, *kwargs.values()))
        return ActorHandle(native, None if spawn.get_if_exists else description)


def get_actor(name: str, namespace: str | None = None) -> ActorHandle:
    """The actor with this name, of Python's or of Rust's, once it is constructed."""
    _session.current()
    if not name:
        raise ValueError("Please supply a non-empty value to get_actor")
    namespace = _native.surroundings()[3] if namespace is None else namespace
    if (native := _native.actor_named(namespace, name)) is None:
        raise ValueError(
            f"Failed to look up actor with name '{name}' in the namespace {namespace!r}"
        )
    return ActorHandle(native, None)


def kill(actor: ActorHandle, *, no_restart: bool = True) -> None:
    """Ends an actor's process at once. The values that only it had are lost."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(
            f"kill() takes an actor's handle, not a {type(actor).__name__}"
        )
    actor._stayput_native.kill(not no_restart)


def exit_actor() -> NoReturn:
    """Ends this actor for good. Its other calls fail, and its values stay."""
    if _running.exit_actor is None:
        raise TypeError("exit_actor API is called on a non-actor worker")
    _running.exit_actor()
    raise ActorExit
