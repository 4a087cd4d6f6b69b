"""Actors whose tensors stay where they are made, with Ray Core's API."""

from . import actor, exceptions, experimental, runtime_context, runtime_env, util
from ._cluster import available_resources, cluster_resources, nodes
from ._native import VERSION, ObjectRef
from ._objects import ObjectRefGenerator, cancel, get, put, wait
from ._pool import mem_pool
from ._session import init, is_initialized, shutdown
from ._tensors import empty
from .actor import get_actor, kill, method
from .remote_function import remote
from .runtime_context import get_gpu_ids, get_runtime_context

__version__ = VERSION
__all__ = [
    "ObjectRef",
    "ObjectRefGenerator",
    "actor",
    "available_resources",
    "cancel",
    "cluster_resources",
    "empty",
    "exceptions",
    "experimental",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "mem_pool",
    "method",
    "nodes",
    "put",
    "remote",
    "runtime_context",
    "runtime_env",
    "shutdown",
    "util",
    "wait",
]
