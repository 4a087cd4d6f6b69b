"""Starting and ending this process's job."""

import atexit
import contextlib
import dataclasses
import json
import os
import sys
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from . import _native
from .runtime_env import RuntimeEnv

JOB_VARIABLE = "_STAYPUT_PYTHON_JOB"
# In a Rust program's job, it makes a worker Python's.
WORKER_VARIABLE = "_STAYPUT_PYTHON_WORKER"
# Options of Ray's that have nothing to act on here.
_NEEDLESS = {
    "object_store_memory": "values stay in the processes that made them",
    "_temp_dir": "nothing is written there",
    "logging_level": "RUST_LOG sets what the runtime logs",
    "configure_logging": "Python's logging is left alone",
}


@dataclasses.dataclass(eq=False)
class Session:
    """What a job's processes all know, and what this one keeps until the job ends."""

    job: dict[str, Any]
    is_driver: bool
    pid: int = dataclasses.field(default_factory=os.getpid)
    kept: dict[Any, Any] = dataclasses.field(default_factory=dict)
    cleanups: contextlib.ExitStack = dataclasses.field(
        default_factory=contextlib.ExitStack
    )

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()

    def __repr__(self) -> str:
        return f"<Stayput job {self.job['id']}>"


session: Session | None = None
# The nodes that `cluster_utils` has planned, by the address that it gave them.
planned: dict[str, list[dict[str, Any]]] = {}
_starting = threading.RLock()


def current() -> Session:
    """This process's job, which is started if there is none."""
    return session or init(ignore_reinit_error=True)


def is_initialized() -> bool:
    return session is not None


def package_versions() -> dict[str, str]:
    """Those of the packages that have been imported."""
    found = {
        name: getattr(module, "__dict__", {}).get("__version__")
        for name, module in sys.modules.copy().items()
        if name.isidentifier() and name not in sys.stdlib_module_names
    }
    return {name: str(it) for name, it in found.items() if isinstance(it, str)}


def _gpus(node: Mapping[str, Any]) -> list[str] | None:
    """None if it has all that the machine has. With no GPU, they are only counted."""
    if "num_gpus" not in node:
        return None
    real, count = _native.gpus(), node["num_gpus"]
    if real and count > len(real):
        raise ValueError(f"num_gpus is {count}, and this machine has {len(real)}")
    return real[:count] if real else list(map(str, range(count))) or None


def _node_settings(node: Mapping[str, Any]) -> list[tuple[str, str]]:
    names = {"num_cpus": "cpus", "_memory": "memory_bytes", "node_name": "node_name"}
    settings = [(ours, str(node[it])) for it, ours in names.items() if it in node]
    for kind in ("resources", "labels"):
        settings += [(kind, f"{k}={v}") for k, v in node.get(kind, {}).items()]
    if (gpus := _gpus(node)) is not None:
        settings.append(("accelerators", "cuda=" + ",".join(gpus)))
    return settings


def add_node(node: Mapping[str, Any]) -> str:
    resources = dict(node.get("resources", {}))
    if "num_cpus" in node:
        resources["cpu"] = node["num_cpus"]
    labels = node.get("labels", {})
    return _native.add_node(node["node_name"], resources, _gpus(node), labels)


def _check_rest(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name in _NEEDLESS:
            warnings.warn(f"{name} has no effect: {_NEEDLESS[name]}", stacklevel=3)
        elif value is not None and (name, value) != ("include_dashboard", False):
            raise NotImplementedError(f"init({name}={value!r}) is not supported")


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    ignore_reinit_error: bool = False,
    log_to_driver: bool = True,
    _memory: int | None = None,
    **others: Any,
) -> Session:
    """Starts a job: on the cluster at `address` or `STAYPUT_ADDRESS`, or else alone.

    `"local"` ignores that variable, and `"auto"` finds this machine's running cluster.
    """
    global session
    _check_rest(others)
    given = {
        "num_cpus": num_cpus,
        "num_gpus": num_gpus,
        "resources": resources,
        "labels": labels,
        "_memory": _memory,
    }
    node = {name: value for name, value in given.items() if value is not None}
    with _starting:
        if session is not None:
            if ignore_reinit_error:
                return session
            raise RuntimeError(
                "init() was called twice; call shutdown() between, or pass "
                "ignore_reinit_error=True"
            )
        job = {
            "id": os.urandom(4).hex(),
            "stayput": _native.VERSION,
            "python": "{}.{}".format(*sys.version_info),
            "packages": package_versions(),
            "is_quiet": not log_to_driver,
        }
        started = Session(job, is_driver=True)
        with contextlib.ExitStack() as cleanups:
            env = RuntimeEnv(**runtime_env or {})
            _start(started, cleanups, address, node, namespace, env)
            started.cleanups = cleanups.pop_all()
        session = started
        return started


def _head(address: str | None) -> list[tuple[str, str]]:
    """The settings that reach the cluster, if the job is to join one."""
    from_variable = os.environ.get("STAYPUT_ADDRESS")
    if address == "auto" and not from_variable:
        if settings := _native.last_head():
            return settings
        raise ConnectionError(
            "this machine is in no cluster; run `stayput start --head`"
        )
    address = from_variable if address in (None, "auto") else address
    return [("address", address)] if address and address != "local" else []


def _start(
    started: Session,
    cleanups: contextlib.ExitStack,
    address: str | None,
    node: dict[str, Any],
    namespace: str | None,
    env: RuntimeEnv,
) -> None:
    from pathlib import Path

    from . import _shipping

    job, more = started.job, list[dict[str, Any]]()
    if address in planned:
        (node, *more), address = planned[address], "local"
    head = _head(address)
    if head and node:
        raise ValueError(f"{next(iter(node))} is for a new cluster, not a running one")
    namespace = namespace or os.environ.get("STAYPUT_NAMESPACE") or f"job-{job['id']}"
    settings = [("namespace", namespace), *head, *_node_settings(node)]

    modules = [_shipping.local_path(it) for it in env.get("py_modules", ())]
    roots = {f"py_modules/{path.name}": path for path in modules}
    if "working_dir" in env:
        roots["working_dir"] = _shipping.local_path(env["working_dir"])
    job["folder"] = str(roots.get("working_dir", ""))
    first = [roots["working_dir"]] if "working_dir" in roots else []
    path = [*first, *(it.parent for it in modules), *map(Path, sys.path)]
    job["path"] = [str(it.absolute()) for it in path]
    job["has_files"] = bool(head and roots)
    job["runtime_env"] = {k: v if k == "env_vars" else str(v) for k, v in env.items()}

    launcher = cleanups.enter_context(_shipping.memory_file())
    _shipping.write_launcher(launcher, roots if head else {}, env.get("excludes", []))
    variables = [*env.env_vars().items(), (JOB_VARIABLE, json.dumps(job))]
    name = Path(sys.argv[0]).name.lstrip("-") or "python"
    _native.start(name, str(launcher), [sys.executable], variables, settings, not head)
    # A script has that attribute once an exception has ended it.
    cleanups.callback(lambda: _native.stop(hasattr(sys, "last_value")))
    for other in more:
        add_node(other)


@atexit.register
def shutdown() -> None:
    """Ends the job, and waits for its workers. `init` can then start another."""
    global session
    with _starting:
        if session is not None and session.is_driver and session.pid == os.getpid():
            ended, session = session, None
            ended.kept.clear()
            ended.cleanups.close()
