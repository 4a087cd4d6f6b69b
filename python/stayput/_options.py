"""The options of tasks, actors and methods: checking them, and what they need."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from . import _labels, _native, _running
from .runtime_env import RuntimeEnv

UNLIMITED = 2**32 - 1

_Check = Callable[[str, Any], None]


def _of_type(*types: type) -> _Check:
    def check(name: str, value: Any) -> None:
        if not isinstance(value, types):
            raise TypeError(
                f"The type of keyword '{name}' must be {(*types, type(None))}, "
                f"but received type {type(value)}"
            )

    return check


def _count(least: int, allowed: str) -> _Check:
    def check(name: str, value: Any) -> None:
        _of_type(int)(name, value)
        if value < least:
            raise ValueError(f"The keyword '{name}' only accepts None, {allowed}")

    return check


def _amount(name: str, value: Any) -> None:
    _of_type(float, int)(name, value)
    if not 0 <= value < math.inf:
        raise ValueError(f"The quantity of resource {name} must be 0 or more")
    if 0 < value < 0.0001:
        raise ValueError(
            f"The precision of the fractional quantity of resource {name} "
            "cannot go beyond 0.0001"
        )


def _resources(name: str, value: Any) -> None:
    _of_type(dict)(name, value)
    for resource, amount in value.items():
        if resource in ("CPU", "GPU"):
            raise ValueError(
                "use num_cpus and num_gpus, and not 'resources', for those"
            )
        _amount(resource, amount)


def _num_returns(name: str, value: Any) -> None:
    _of_type(int, str)(name, value)
    if value == "dynamic":
        raise NotImplementedError(
            "num_returns='dynamic' is not supported; use 'streaming'"
        )
    if value != "streaming" and (isinstance(value, str) or value < 0):
        raise ValueError(
            f"The keyword '{name}' only accepts None, a non-negative integer, "
            "or 'streaming' (for generators)"
        )


def _retry_exceptions(name: str, value: Any) -> None:
    _of_type(bool, list, tuple)(name, value)
    for it in () if isinstance(value, bool) else value:
        if not (isinstance(it, type) and issubclass(it, Exception)):
            raise TypeError(f"{name} lists classes of exceptions, and not {it!r}")


def _runtime_env(name: str, value: Any) -> None:
    _of_type(dict)(name, value)
    for field in RuntimeEnv(**value).keys() - {"env_vars"}:
        raise NotImplementedError(
            f"runtime_env's {field!r} is supported only in init()"
        )


def _one_of(*allowed: Any) -> _Check:
    def check(name: str, value: Any) -> None:
        if value not in allowed:
            raise ValueError(f"{name} is one of {allowed}, and not {value!r}")

    return check


def _only(*defaults: Any) -> _Check:
    def check(name: str, value: Any) -> None:
        if value not in defaults:
            raise NotImplementedError(f"{name}={value!r} is not supported")

    return check


def _strategy(name: str, value: Any) -> None:
    if not hasattr(value, "_place"):
        _one_of("DEFAULT", "SPREAD")(name, value)


def check_transport(name: Any) -> None:
    """The runtime picks the fastest path itself, so each of Ray's names means that."""
    known = (None, "object_store", "gloo", "nccl", "nixl", "cuda_ipc")
    if (name.lower() if isinstance(name, str) else name) not in known:
        raise ValueError(f"Invalid tensor transport {name!r}; none needs to be named")


_LIMIT = _count(-1, "0, -1 or a positive integer, where -1 represents infinity.")
_OF_ANY: dict[str, _Check] = {
    "name": _of_type(str),
    "enable_task_events": _of_type(bool),
    "_generator_backpressure_num_objects": _LIMIT,
}
_PLACED: dict[str, _Check] = {
    "num_cpus": _amount,
    "num_gpus": _amount,
    "memory": _amount,
    "resources": _resources,
    "label_selector": _labels.check_selector,
    "scheduling_strategy": _strategy,
    "placement_group": lambda name, value: None,
    "placement_group_bundle_index": _LIMIT,
    "placement_group_capture_child_tasks": _of_type(bool),
    "runtime_env": _runtime_env,
    "accelerator_type": _only(),
    "fallback_strategy": _labels.check_fallbacks,
    "object_store_memory": _only(0),
}
_CALLED: dict[str, _Check] = {
    "num_returns": _num_returns,
    "retry_exceptions": _retry_exceptions,
}
TASK = _OF_ANY | _PLACED | _CALLED
TASK |= {"max_retries": _LIMIT, "max_calls": _count(0, "0 or a positive integer")}
METHOD = _OF_ANY | _CALLED
METHOD |= {
    "max_task_retries": _LIMIT,
    "concurrency_group": _of_type(str),
    "tensor_transport": lambda _, value: check_transport(value),
}
ACTOR = _PLACED | {
    "name": _of_type(str),
    "namespace": _of_type(str),
    "lifetime": _one_of("detached", "non_detached"),
    "get_if_exists": _of_type(bool),
    "max_restarts": _LIMIT,
    "max_task_retries": _LIMIT,
    "max_pending_calls": _LIMIT,
    "max_concurrency": _count(1, "or a positive integer"),
    "concurrency_groups": _of_type(dict),
    "allow_out_of_order_execution": _of_type(bool),
    "enable_task_events": _of_type(bool),
    "enable_tensor_transport": _of_type(bool),
}


def checked(
    options: Mapping[str, Any], known: Mapping[str, _Check], of: str
) -> dict[str, Any]:
    """Those that are not `None`, which is the default of all but `placement_group`."""
    for name, value in options.items():
        if name not in known:
            raise ValueError(
                f"Invalid option keyword {name} for {of}. Valid ones are {list(known)}."
            )
        if value is not None:
            known[name](name, value)
    return {k: v for k, v in options.items() if v is not None or k == "placement_group"}


def limit(count: int) -> int:
    return UNLIMITED if count < 0 else min(count, UNLIMITED)


def placed(
    options: Mapping[str, Any], default_cpus: float
) -> tuple[_native.Needs, dict[str, Any]]:
    """What a task or an actor needs, and what its worker is told of that."""
    resources = {
        "CPU": options.get("num_cpus", default_cpus),
        "GPU": options.get("num_gpus", 0),
        "memory": options.get("memory", 0),
        **options.get("resources", {}),
    }
    header: dict[str, Any] = {
        "resources": {k: float(v) for k, v in resources.items() if v}
    }
    own = RuntimeEnv(**options.get("runtime_env", {})).env_vars()
    if env := (_running.inherited("env") or {}) | own:
        header["env"] = env
    fallbacks = [it["label_selector"] for it in options.get("fallback_strategy", ())]
    selectors = [options.get("label_selector", {}), *fallbacks]
    needs = to_needs(resources, selectors)
    strategy = options.get("scheduling_strategy")
    group = options.get("placement_group", "default")
    has_group = group not in (None, "default")
    if _must_pick(selectors):
        header["is_picked"] = True
        if strategy or has_group:
            raise NotImplementedError(
                "beside a scheduling strategy, a label selector supports only equality"
            )
        return needs, header

    if has_group:
        bundle = options.get("placement_group_bundle_index", -1)
        captures = options.get("placement_group_capture_child_tasks")
        needs = group._place(needs, header, bundle, captures)
    elif strategy == "SPREAD":
        needs = needs.spread()
    elif strategy not in (None, "DEFAULT"):
        needs = strategy._place(needs, header)
    elif strategy is None and group is not None and _running.inherited("captures"):
        needs = _running.inherited("group")._place(needs, header, -1, True)
    return needs, header


def _must_pick(selectors: list[Any]) -> bool:
    return len(selectors) > 1 or not _labels.is_plain(selectors[0])


def to_needs(resources: Mapping[str, float], selectors: list[Any]) -> _native.Needs:
    """`node:ADDRESS` stands for the node at that address."""
    rest = {k: v for k, v in resources.items() if v and not k.startswith("node:")}
    rest["cpu"], gpus = rest.pop("CPU", 0), rest.pop("GPU", 0)
    if _must_pick(selectors):
        node = _labels.pick_node(selectors, {**rest, "cuda": gpus})
        return _native.Needs(rest, gpus, {}).on_node(node)
    needs = _native.Needs(rest, gpus, selectors[0])
    for wanted in (name for name in resources if name.startswith("node:")):
        there = [name for name, ip, *_ in _native.nodes() if f"node:{ip}" == wanted]
        if not there:
            raise ValueError(f"no node has the resource {wanted!r}")
        needs = needs.on_node(there[0])
    return needs
