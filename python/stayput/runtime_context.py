"""What a driver, a task or an actor can learn of itself."""

from typing import Any

from . import _native, _running, _session
from ._handles import ActorHandle
from .runtime_env import RuntimeEnv


class RuntimeContext:
    def get_job_id(self) -> str:
        return str(_session.current().job["id"])

    def get_worker_id(self) -> str:
        return _native.surroundings()[0]

    def get_node_id(self) -> str:
        """The node's name. A driver that has joined a cluster gets its machine's."""
        _, address, node, *_ = _native.surroundings()
        if node is not None:
            return node
        nodes = _native.nodes()
        return next((it for it in nodes if it[1] == address), nodes[0])[0]

    def get_task_id(self) -> str | None:
        running = _running.call.get()
        return running[1] if running else None

    def is_canceled(self) -> bool:
        """Whether the running call has been cancelled. A coroutine need not ask."""
        return _native.is_cancelled()

    def get_actor_id(self) -> str | None:
        return None if _running.actor is None else _native.this_actor().id

    def get_actor_name(self) -> str | None:
        return None if _running.actor is None else _running.actor.get("name", "")

    def get_placement_group_id(self) -> str | None:
        group = _running.inherited("group")
        return group.id.hex() if group else None

    def get_assigned_resources(self) -> dict[str, float]:
        return dict(_running.inherited("resources") or {})

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": list(_running.gpu_ids)}

    def get_node_labels(self) -> dict[str, str]:
        return next(it[2] for it in _native.nodes() if it[0] == self.get_node_id())

    @property
    def namespace(self) -> str:
        return _native.surroundings()[3]

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return _native.surroundings()[4] > 0

    @property
    def runtime_env(self) -> RuntimeEnv:
        of_job = _session.current().job.get("runtime_env", {})
        variables = of_job.get("env_vars", {}) | (_running.inherited("env") or {})
        return RuntimeEnv(**of_job | ({"env_vars": variables} if variables else {}))

    @property
    def current_actor(self) -> ActorHandle:
        if _running.actor is None:
            raise RuntimeError("current_actor works only inside an actor")
        return ActorHandle(_native.this_actor(), _running.actor["description"])


def get_runtime_context() -> RuntimeContext:
    _session.current()
    return RuntimeContext()


def get_gpu_ids() -> list[Any]:
    """The GPUs that this task or actor was given, as its node names them."""
    return [int(it) if it.isdigit() else it for it in _running.gpu_ids]
