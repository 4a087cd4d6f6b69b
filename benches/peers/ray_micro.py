"""The 23 rows of `ray microbenchmark`: one script, for Ray and for Stayput.

Each gives the time for one operation. `benches/workloads/micro` is their Rust side.
"""

import itertools
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import ray

import ray_either
from fastest import fastest_rounds
from measure import (
    REPEAT_SECONDS,
    WARM_UP_SECONDS,
    Figure,
    check,
    mean_seconds,
    repeat,
    seconds_per_round,
    settle,
)

REPLY = b"ok"
BATCH = 1000
LARGE_BATCH = 5000
TASKS_OF_AN_ACTOR = 10_000
CALLERS = 4
SERVERS = max(len(os.sched_getaffinity(0)) // 2, 1)
PUTTING_TASKS = 10
SMALL_PUTS = 100
LARGE_PUTS = 10
# 800 MiB of int64, and 80 MiB.
DRIVER_ELEMENTS = 100 << 20
TASK_ELEMENTS = 10 << 20
REFS = 10_000
GROUPS = 100


def timed(play: Callable[[int], int], size: int) -> Figure:
    """Time rounds of `play(size)`, which returns how many operations it has done.

    A whole round of some rows takes many seconds, so the warm-up's are a tenth.
    """
    tenth = max(size // 10, 1)
    operations = play(tenth) * size // tenth
    settle()
    mean_seconds(lambda: play(tenth), WARM_UP_SECONDS)
    seconds = repeat(
        lambda: mean_seconds(lambda: check(play(size), operations), REPEAT_SECONDS)
    )
    return Figure.micros(seconds).per(operations)


def count_replies(calls: Iterable[object]) -> int:
    """Start all the calls, then check their replies and count them."""
    replies = ray.get(list(calls))
    check(replies, [REPLY] * len(replies))
    return len(replies)


def total(counts: Iterable[object]) -> int:
    return int(sum(ray.get(list(counts))))


def put_values(make: Callable[[], Any], count: int) -> int:
    """Put so many values, drop each but the last, and read that back."""
    for _ in range(count - 1):
        ray.put(make())
    found = ray.get(ray.put(make()))
    check(found[-1] if isinstance(found, np.ndarray) else found, 0)
    return count


def put_small(count: int) -> int:
    return put_values(lambda: 0, count)


def put_fresh_arrays(count: int) -> int:
    return put_values(lambda: np.zeros(TASK_ELEMENTS, np.int64), count)


def call_in_turn(servers: list[Any], count: int) -> int:
    turns = itertools.islice(itertools.cycle(servers), count)
    return count_replies(server.reply.remote() for server in turns)


reply_task = ray.remote(lambda: REPLY)


def submit(count: int) -> int:
    return count_replies(reply_task.remote() for _ in range(count))


class Server:
    def reply(self) -> bytes:
        return REPLY

    def reply_to(self, _argument: int) -> bytes:
        return REPLY


class AsyncServer:
    async def reply(self) -> bytes:
        return REPLY

    async def reply_to(self, _argument: int) -> bytes:
        return REPLY


class Client:
    def __init__(self, servers: list[Any]) -> None:
        self.servers = servers

    def submit(self, count: int) -> int:
        return submit(count)

    def call_each(self, count: int) -> int:
        return call_in_turn(self.servers, count * len(self.servers))

    def call_with_a_ref(self, count: int) -> int:
        argument, server = ray.put(0), self.servers[0]
        return count_replies(server.reply_to.remote(argument) for _ in range(count))


def spawn(cls: type, *arguments: object, **options: object) -> Any:
    return ray.remote(num_cpus=0, **options)(cls).remote(*arguments)


def get() -> Figure:
    stored = ray.put(0)

    def play(count: int) -> int:
        check(sum(ray.get(stored) for _ in range(count)), 0)
        return count

    return timed(play, BATCH)


def put_large() -> Figure:
    zeros = np.zeros(DRIVER_ELEMENTS, np.int64)
    seconds = fastest_rounds(lambda _: check(put_values(lambda: zeros, 1), 1))
    return Figure.micros(seconds)


def from_tasks(task: Any, puts: int) -> int:
    return total(task.remote(puts) for _ in range(PUTTING_TASKS))


def put_small_from_tasks() -> Figure:
    return timed(partial(from_tasks, ray.remote(put_small)), SMALL_PUTS)


def put_large_from_tasks() -> Figure:
    task, puts = ray.remote(put_fresh_arrays), PUTTING_TASKS * LARGE_PUTS
    seconds = fastest_rounds(lambda _: check(from_tasks(task, LARGE_PUTS), puts))
    return Figure.micros(seconds).per(puts)


def get_refs() -> Figure:
    holder = ray.remote(lambda: [ray.put(1) for _ in range(REFS)]).remote()
    check(ray.get(ray.get(holder)[-1]), 1)
    return Figure.micros(seconds_per_round(lambda _: check(len(ray.get(holder)), REFS)))


def wait() -> Figure:
    """One operation submits a batch, and takes one finished task with each wait."""

    def play(count: int) -> int:
        left = [reply_task.remote() for _ in range(count)]
        for turn in range(count):
            # Asking once is enough for Ray to fetch them all.
            finished, left = ray.wait(left, fetch_local=turn == 0)
        check((count_replies(finished), left), (1, []))
        return count

    return timed(play, BATCH).per(1 / BATCH)


def one_by_one(call: Callable[[], object]) -> Figure:
    return Figure.micros(seconds_per_round(lambda _: check(ray.get(call()), REPLY)))


def tasks_from_actors() -> Figure:
    actors = [spawn(Client, []) for _ in range(CALLERS)]
    return timed(
        lambda count: total(it.submit.remote(count) for it in actors), TASKS_OF_AN_ACTOR
    )


def calls_one_by_one(cls: type) -> Figure:
    server = spawn(cls)
    return one_by_one(server.reply.remote)


def calls_from_driver(cls: type, **options: object) -> Figure:
    return timed(partial(call_in_turn, [spawn(cls, **options)]), BATCH)


def calls_with_numbers() -> Figure:
    server = spawn(AsyncServer)
    return timed(
        lambda count: count_replies(server.reply_to.remote(it) for it in range(count)),
        BATCH,
    )


def calls_from_one_actor(cls: type) -> Figure:
    client = spawn(Client, [spawn(cls) for _ in range(SERVERS)])
    return timed(lambda count: total([client.call_each.remote(count)]), LARGE_BATCH)


def calls_from_tasks(cls: type) -> Figure:
    servers, task = [spawn(cls) for _ in range(SERVERS)], ray.remote(call_in_turn)
    return timed(
        lambda count: total(task.remote(servers, count) for _ in range(CALLERS)),
        LARGE_BATCH,
    )


def calls_with_a_ref() -> Figure:
    clients = [spawn(Client, [spawn(Server)]) for _ in range(SERVERS)]
    return timed(
        lambda count: total(it.call_with_a_ref.remote(count) for it in clients), BATCH
    )


def reserve_and_free(count: int) -> int:
    groups = [ray.util.placement_group([{"slots": 0.001}]) for _ in range(count)]
    check([group.wait(timeout_seconds=30) for group in groups], [True] * count)
    for group in groups:
        ray.util.remove_placement_group(group)
    return count


ROWS: dict[str, Callable[[], Figure]] = {
    "get": get,
    "put": partial(timed, put_small, SMALL_PUTS),
    "put_multi": put_small_from_tasks,
    "put_large": put_large,
    "put_large_multi": put_large_from_tasks,
    "get_refs": get_refs,
    "wait": wait,
    "task_sync": lambda: one_by_one(reply_task.remote),
    "task_async": partial(timed, submit, BATCH),
    "task_batch": lambda: timed(submit, BATCH).per(1 / BATCH),
    "task_multi": tasks_from_actors,
    "call_sync": partial(calls_one_by_one, Server),
    "call_async": partial(calls_from_driver, Server),
    "call_threads": partial(calls_from_driver, Server, max_concurrency=16),
    "call_1_n": partial(calls_from_one_actor, Server),
    "call_n_n": partial(calls_from_tasks, Server),
    "call_n_n_arg": calls_with_a_ref,
    "async_sync": partial(calls_one_by_one, AsyncServer),
    "async_async": partial(calls_from_driver, AsyncServer),
    "async_arg": calls_with_numbers,
    "async_1_n": partial(calls_from_one_actor, AsyncServer),
    "async_n_n": partial(calls_from_tasks, AsyncServer),
    "groups": partial(timed, reserve_and_free, GROUPS),
}


def on_a_cluster(row: Callable[[], Figure]) -> Figure:
    if not ray.is_initialized():
        ray.init(include_dashboard=False, resources={"slots": 100})
    return row()


if __name__ == "__main__":
    ray_either.main(
        {f"micro_{name}": partial(on_a_cluster, row) for name, row in ROWS.items()}
    )
