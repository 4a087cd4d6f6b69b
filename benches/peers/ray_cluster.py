"""Starts a local Ray cluster and its actors with the optional costs off."""

import atexit
from typing import Any

import ray
from ray.cluster_utils import Cluster


class Empty:
    def ping(self) -> None:
        pass


def start_cluster(**options: object) -> None:
    """Start a cluster unless there is one. Ray stops it when this process exits."""
    if ray.is_initialized():
        return
    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        logging_level="warning",
        **options,
    )


def start_nodes(*names: str) -> None:
    """Start a node for each name, with one of a resource that is so called."""
    cluster = Cluster(shutdown_at_exit=False)
    # In reverse order: the driver must leave before its cluster stops.
    atexit.register(cluster.shutdown)
    atexit.register(ray.shutdown)
    for name in names:
        cluster.add_node(
            resources={name: 1}, object_store_memory=4 << 30, include_dashboard=False
        )
    ray.init(address=cluster.address, log_to_driver=False, logging_level="warning")


def actor_class(cls: type, **options: object) -> Any:
    """Do as `@ray.remote` does, without the task events that feed the dashboard."""
    return ray.remote(enable_task_events=False, **options)(cls)
