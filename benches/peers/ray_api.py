"""The script that `benches/python` runs on both systems. It prints a line of JSON."""

import json
import statistics
import time
from collections.abc import Callable

import numpy as np
import ray
from numpy.typing import NDArray

BATCH = 1000
HANDOFF_BYTES = 64 << 20
PAGE_BYTES = 4096


class Peer:
    def __init__(self) -> None:
        self.array = np.ones(HANDOFF_BYTES, np.uint8)

    def make(self) -> NDArray[np.uint8]:
        return self.array

    def touch(self, array: NDArray[np.uint8]) -> int:
        return int(array[::PAGE_BYTES].sum())


class Idle:
    def nothing(self) -> None:
        pass


def median_us(work: Callable[[], object], times: int, each: int = 1) -> float:
    """Run `work` twice so many times, and give the median of the second half."""
    spans = []
    for _ in range(2 * times):
        start = time.perf_counter()
        work()
        spans.append(time.perf_counter() - start)
    return statistics.median(spans[times:]) / each * 1e6


def main() -> None:
    start = time.perf_counter()
    ray.init(num_cpus=2, include_dashboard=False)
    idle = ray.remote(Idle).remote()
    ray.get(idle.nothing.remote())
    figures = {"startup": (time.perf_counter() - start) * 1e6}

    def batch(call: Callable[[], object]) -> float:
        return median_us(lambda: ray.get([call() for _ in range(BATCH)]), 4, BATCH)

    figures["call_sync"] = median_us(lambda: ray.get(idle.nothing.remote()), 2000)
    figures["call_async"] = batch(idle.nothing.remote)
    figures["tasks"] = batch(ray.remote(lambda: None).remote)
    producer, consumer = (ray.remote(Peer).remote() for _ in range(2))

    def hand_off() -> None:
        pages = ray.get(consumer.touch.remote(producer.make.remote()))
        if pages != HANDOFF_BYTES // PAGE_BYTES:
            raise SystemExit("the array did not arrive")

    figures["handoff_64m"] = median_us(hand_off, 20)
    ray.shutdown()
    print(json.dumps({"system": ray.__name__, **figures}))


if __name__ == "__main__":
    main()
