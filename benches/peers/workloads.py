"""The size, the timing and the right answer of each workload.

A peer supplies the callable that does one round of the work.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from measure import BRIEF, Figure, check, repeat, seconds_per_round, settle

Actor = TypeVar("Actor")
Timer = Callable[[Callable[[int], None]], list[float]]

SPAWNS_IN_A_ROW = 5 if BRIEF else 20
WARM_UP_SPAWNS = 4
ASYNC_CALLS = 1000
TASKS = 20_000
WARM_UP_TASKS = 1000
ELEMENT_BYTES = 4
STRIDE_ELEMENTS = 4096 // ELEMENT_BYTES
HANDOFF_ELEMENTS = {
    "handoff_4k": (4 << 10) // ELEMENT_BYTES,
    "handoff_1m": (1 << 20) // ELEMENT_BYTES,
    "handoff_64m": (64 << 20) // ELEMENT_BYTES,
    "handoff_512m": (512 << 20) // ELEMENT_BYTES,
}
REPLICAS = 2
CROWD = 16
CROWD_WORK_SECONDS = 100e-6


def gpt2_shapes() -> list[tuple[int, ...]]:
    """Return the shapes of GPT-2's parameter tensors."""
    width = 768

    def linear(inputs: int, outputs: int) -> list[tuple[int, ...]]:
        return [(inputs, outputs), (outputs,)]

    norm: list[tuple[int, ...]] = [(width,), (width,)]
    attention = linear(width, 3 * width) + linear(width, width)
    perceptron = linear(width, 4 * width) + linear(4 * width, width)
    block = norm + attention + norm + perceptron
    shapes = [(50257, width), (1024, width), *(block * 12), *norm]
    check((len(shapes), sum(map(math.prod, shapes))), (148, 124_439_808))
    return shapes


def startup(program: str) -> Figure:
    """Time a program of this directory until it prints the line `replied`."""
    command = [sys.executable, str(Path(__file__).with_name(program))]

    def sample() -> float:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            assert child.stdout is not None
            replied = "replied\n" in child.stdout
            seconds = time.perf_counter() - start
            child.stdout.read()
        check((replied, child.returncode), (True, 0))
        return seconds

    # A round has no time for a warm-up, and the median leaves one cold start out.
    if not BRIEF:
        sample()
    return Figure.millis(repeat(sample))


def spawn(start: Callable[[], Actor], stop: Callable[[list[Actor]], None]) -> Figure:
    """Time `start`, which returns once its new actor has replied."""

    def sample(count: int) -> float:
        begin = time.perf_counter()
        actors = [start() for _ in range(count)]
        seconds = time.perf_counter() - begin
        stop(actors)
        return seconds / count

    sample(WARM_UP_SPAWNS)
    return Figure.millis(repeat(lambda: sample(SPAWNS_IN_A_ROW)))


def recover(
    start: Callable[[], Actor],
    pid: Callable[[Actor], int],
    stop: Callable[[Actor], None],
) -> Figure:
    """Time from the kill of a new restartable actor until `pid` returns again."""

    def sample() -> float:
        actor = start()
        before = pid(actor)
        begin = time.perf_counter()
        os.kill(before, signal.SIGKILL)
        after = pid(actor)
        seconds = time.perf_counter() - begin
        check(after != before, True)
        stop(actor)
        return seconds

    sample()
    return Figure.millis(repeat(sample))


def call_sync(call: Callable[[], object]) -> Figure:
    """Time `call`, which returns the reply of an empty method."""
    return Figure.micros(seconds_per_round(lambda _: check(call(), None)))


def call_async(call_many: Callable[[int], Sequence[object]]) -> Figure:
    """Time `call_many`, which makes that many calls and then waits for all."""
    replies = [None] * ASYNC_CALLS
    seconds = seconds_per_round(lambda _: check(call_many(ASYNC_CALLS), replies))
    return Figure.micros(seconds).per(ASYNC_CALLS)


def tasks(run_many: Callable[[int], Sequence[object]]) -> Figure:
    """Time `run_many`, which submits that many empty tasks and then waits for all."""

    def sample(count: int) -> float:
        start = time.perf_counter()
        check(run_many(count), [None] * count)
        return (time.perf_counter() - start) / count

    sample(WARM_UP_TASKS)
    settle()
    return Figure.micros(repeat(lambda: sample(TASKS)))


def crowd_work(call_all: Callable[[float], Sequence[object]]) -> Figure:
    """Time `call_all`, which has each of a crowd compute for so long, and waits."""
    replies = [None] * CROWD
    seconds = seconds_per_round(lambda _: check(call_all(CROWD_WORK_SECONDS), replies))
    return Figure.micros(seconds).per(CROWD)


def handoff(
    elements: int, hand_over: Callable[[int], float], timer: Timer = seconds_per_round
) -> Figure:
    """Time `hand_over`, which takes a round's number and returns its sum."""
    reads = elements // STRIDE_ELEMENTS
    return Figure.micros(timer(lambda number: check(hand_over(number), number * reads)))


def weight_sync(
    sync: Callable[[], Sequence[float]], timer: Timer = seconds_per_round
) -> Figure:
    """Time `sync`, which returns the checksum of each replica.

    Every element starts at 1 and each tensor's first gains 1 a round. A
    checksum is the sum of the first and last elements of a replica's tensors.
    """
    tensors = len(gpt2_shapes())
    return Figure.millis(
        timer(lambda number: check(sync(), [tensors * (number + 2)] * REPLICAS))
    )
