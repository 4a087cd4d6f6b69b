"""The `python_*` workloads: one script, for Ray and for Stayput."""

import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import ray
from numpy.typing import NDArray

import ray_either
import workloads
from fastest import fastest_rounds
from measure import Figure, check, repeat

HANDOFF_BYTES = 64 << 20
PAGE_BYTES = 4096
TOKENS_SHAPE = (1000, 500)
VOCABULARY = 50_000
# The argument that makes this the program whose start `python_startup` times.
FIRST_REPLY = "--first-reply"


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

    def echo(self, value: object) -> object:
        return value


def start() -> None:
    if not ray.is_initialized():
        ray.init(num_cpus=2, include_dashboard=False)


def first_reply() -> None:
    begin = time.perf_counter()
    start()
    idle = ray.remote(Idle).remote()
    check(ray.get(idle.nothing.remote()), None)
    print("replied", time.perf_counter() - begin)
    ray.shutdown()


def startup() -> Figure:
    def sample() -> float:
        command = [sys.executable, __file__, FIRST_REPLY]
        words = subprocess.check_output(command, text=True).split()
        return float(words[words.index("replied") + 1])

    return Figure.millis(repeat(sample))


def call_sync() -> Figure:
    start()
    idle = ray.remote(Idle).remote()
    return workloads.call_sync(lambda: ray.get(idle.nothing.remote()))


def batches(call: Callable[[], object]) -> Figure:
    return workloads.call_async(lambda count: ray.get([call() for _ in range(count)]))


def call_async() -> Figure:
    start()
    idle = ray.remote(Idle).remote()
    return batches(idle.nothing.remote)


def tasks() -> Figure:
    start()
    return batches(ray.remote(lambda: None).remote)


def handoff() -> Figure:
    start()
    producer, consumer = (ray.remote(Peer).remote() for _ in range(2))

    def hand_over(_: int) -> None:
        pages = ray.get(consumer.touch.remote(producer.make.remote()))
        check(pages, HANDOFF_BYTES // PAGE_BYTES)

    return Figure.micros(fastest_rounds(hand_over))


def tokens() -> Figure:
    start()
    idle = ray.remote(Idle).remote()
    rows = np.random.default_rng(0).integers(VOCABULARY, size=TOKENS_SHAPE).tolist()

    def echo(_: int) -> None:
        check(ray.get(idle.echo.remote(rows))[-1], rows[-1])

    return Figure.micros(fastest_rounds(echo))


if __name__ == "__main__":
    if sys.argv[1:] == [FIRST_REPLY]:
        first_reply()
    else:
        ray_either.main(
            {
                "python_startup": startup,
                "python_call_sync": call_sync,
                "python_call_async": call_async,
                "python_tasks": tasks,
                "python_handoff_64m": handoff,
                "python_tokens": tokens,
            }
        )
