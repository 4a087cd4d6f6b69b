"""The `ray` system: Ray actors, with NumPy arrays through the object store."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ray

import footprint
import workloads
from fastest import fastest_rounds
from measure import Figure, check, main, seconds_per_round
from numpy_tensors import Array, checksum, filled, gpt2_weights, step, strided_sum
from ray_cluster import Empty, actor_class, start_cluster, start_nodes


class Restartable:
    def pid(self) -> int:
        return os.getpid()


class Computer:
    def compute(self, seconds: float) -> None:
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass


class Producer:
    def produce(self, elements: int, number: int) -> Array:
        return filled(elements, number)


class Consumer:
    def consume(self, tensor: Array) -> float:
        return strided_sum(tensor)


class Trainer:
    def __init__(self) -> None:
        self.weights = gpt2_weights(1)

    def step(self) -> list[Array]:
        step(self.weights)
        return self.weights


class Replica:
    def __init__(self) -> None:
        self.weights = gpt2_weights(0)

    def load(self, weights: list[Array]) -> float:
        for own, theirs in zip(self.weights, weights, strict=True):
            own[...] = theirs
        return checksum(self.weights)


EMPTY = actor_class(Empty)


def start_empty() -> Any:
    actor = EMPTY.remote()
    check(ray.get(actor.ping.remote()), None)
    return actor


def stop(actors: list[Any]) -> None:
    for actor in actors:
        ray.kill(actor)


def spawn() -> Figure:
    start_cluster()
    return workloads.spawn(start_empty, stop)


def recover() -> Figure:
    start_cluster()
    actors = actor_class(Restartable, max_restarts=1, max_task_retries=-1)
    return workloads.recover(
        actors.remote, lambda actor: int(ray.get(actor.pid.remote())), ray.kill
    )


def call_sync() -> Figure:
    start_cluster()
    actor = start_empty()
    return workloads.call_sync(lambda: ray.get(actor.ping.remote()))


def call_async() -> Figure:
    start_cluster()
    actor = start_empty()
    return workloads.call_async(
        lambda calls: ray.get([actor.ping.remote() for _ in range(calls)])
    )


def tasks() -> Figure:
    start_nodes("head")
    empty = ray.remote(enable_task_events=False)(lambda: None)
    return workloads.tasks(
        lambda count: ray.get([empty.remote() for _ in range(count)])
    )


def start_crowd() -> list[Any]:
    start_cluster()
    computers = actor_class(Computer)
    crowd = [computers.remote() for _ in range(workloads.CROWD)]
    ray.get([actor.compute.remote(0) for actor in crowd])
    return crowd


def crowd_work() -> Figure:
    crowd = start_crowd()
    return workloads.crowd_work(
        lambda seconds: ray.get([actor.compute.remote(seconds) for actor in crowd])
    )


def crowd_call() -> Figure:
    crowd, idle_actor = start_crowd(), start_empty()
    _busy = [actor.compute.remote(600) for actor in crowd]
    figure = workloads.call_sync(lambda: ray.get(idle_actor.ping.remote()))
    stop(crowd)
    return figure


def handoff(elements: int) -> Figure:
    start_cluster()
    return between(actor_class(Producer), actor_class(Consumer), elements)


def crossnode() -> Figure:
    start_nodes("first", "second")
    return between(
        actor_class(Producer, resources={"first": 1}),
        actor_class(Consumer, resources={"second": 1}),
        workloads.HANDOFF_ELEMENTS["handoff_512m"],
    )


def between(producers: Any, consumers: Any, elements: int) -> Figure:
    producer, consumer = producers.remote(), consumers.remote()

    def hand_over(number: int) -> float:
        tensor = producer.produce.remote(elements, number)
        return float(ray.get(consumer.consume.remote(tensor)))

    # A small array goes inside its message, and not through the store.
    is_small = elements == workloads.HANDOFF_ELEMENTS["handoff_4k"]
    timer: workloads.Timer = seconds_per_round if is_small else fastest_rounds
    return workloads.handoff(elements, hand_over, timer)


def weight_sync() -> Figure:
    start_cluster()
    trainer = actor_class(Trainer).remote()
    replicas = [actor_class(Replica).remote() for _ in range(workloads.REPLICAS)]

    def sync() -> list[float]:
        weights = trainer.step.remote()
        return list(ray.get([replica.load.remote(weights) for replica in replicas]))

    return workloads.weight_sync(sync, fastest_rounds)


def idle(measure: Callable[[], Figure]) -> Figure:
    start_cluster()
    actors = [start_empty() for _ in range(footprint.IDLE_ACTORS)]
    figure = measure()
    check(ray.get([actor.ping.remote() for actor in actors]), [None] * len(actors))
    return figure


if __name__ == "__main__":
    main(
        "ray",
        "ray",
        {
            "startup": partial(workloads.startup, "ray_startup.py"),
            "spawn": spawn,
            "recover": recover,
            "call_sync": call_sync,
            "call_async": call_async,
            "tasks": tasks,
            **{
                name: partial(handoff, elements)
                for name, elements in workloads.HANDOFF_ELEMENTS.items()
            },
            "crowd_work": crowd_work,
            "crowd_call": crowd_call,
            "crossnode_512m": crossnode,
            "weight_sync": weight_sync,
            "idle_rss": partial(idle, footprint.idle_rss),
            "idle_cpu": partial(idle, footprint.idle_cpu),
        },
    )
