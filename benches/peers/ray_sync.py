"""Ray's side of `benches/sync`: a whole model through the object store."""

import json
import os
import time
from pathlib import Path

import numpy as np
import ray
from numpy.typing import NDArray

from measure import Figure, check, main, repeat
from ray_cluster import actor_class

Weights = dict[str, NDArray[np.uint8]]


def load(path: str) -> Weights:
    """Return the bytes of each tensor in one safetensors file."""
    file = Path(path).read_bytes()
    start = 8 + int.from_bytes(file[:8], "little")
    data = np.frombuffer(file, np.uint8, offset=start)
    return {
        name: data[slice(*entry["data_offsets"])].copy()
        for name, entry in json.loads(file[8:start]).items()
        if name != "__metadata__"
    }


class Holder:
    def __init__(self, path: str) -> None:
        self.weights = load(path)

    def step(self) -> int:
        for tensor in self.weights.values():
            tensor[:1] += 1
        return self.first_bytes()

    def first_bytes(self) -> int:
        return sum(int(tensor[:1].sum()) for tensor in self.weights.values())

    def publish(self) -> Weights:
        return self.weights

    def take(self, weights: Weights) -> int:
        for name, own in self.weights.items():
            own[...] = weights[name]
        return self.first_bytes()


def full_sync() -> Figure:
    ray.init(log_to_driver=False, logging_level="warning", _node_ip_address="10.7.0.1")
    trainer, generator = (
        actor_class(Holder, resources={node: 1}).remote(os.environ["SYNC_MODEL"])
        for node in ("node1", "node2")
    )

    def seconds() -> float:
        expected = ray.get(trainer.step.remote())
        start = time.perf_counter()
        check(ray.get(generator.take.remote(trainer.publish.remote())), expected)
        return time.perf_counter() - start

    seconds()
    return Figure.millis(repeat(seconds))


if __name__ == "__main__":
    main("ray", "ray", {"sync_full_fast": full_sync, "sync_full_1gbit": full_sync})
