"""The `torch` system on a GPU: hand-offs through `torch.multiprocessing`.

The hops are those of Stayput's workloads: the driver asks a producer, which sends
its tensor to a consumer, which answers the driver. All workloads share the two
processes, since importing PyTorch takes longer than they do.
"""

import argparse
import json
import os
import statistics
import sys
import threading
from functools import partial
from typing import Any

import torch
import torch.multiprocessing as mp

from measure import check, seconds_per_round

LENS_BYTES = {"4k": 4 << 10, "1m": 1 << 20, "64m": 64 << 20, "512m": 512 << 20}
PERIOD = 65_521
TENSORS = 2
REPEAT_SECONDS = 0.1


def pattern(length: int, start: int, device: str) -> torch.Tensor:
    indices = torch.arange(start, start + length, dtype=torch.int32, device=device)
    return (indices % PERIOD).float()


def produce(device: str, orders: Any, tensors: Any) -> None:
    kept: list[torch.Tensor] = []
    for order, length, number in iter(orders.get, None):
        if order == "make":
            kept = [pattern(length, start, device) for start in range(TENSORS)]
        elif order == "change":
            kept[number].add_(1)
        if order in ("make", "change") and device == "cuda":
            torch.cuda.synchronize()
        if order == "read":
            tensor = torch.full((length,), float(number), device=device)
        else:
            tensor = kept[number]
        tensors.put((order, number, tensor))
    tensors.put(None)
    # The consumer's tensors are valid only while this process lives.
    orders.get()


def consume(device: str, tensors: Any, answers: Any) -> None:
    held = None
    while (message := tensors.get()) is not None:
        order, number, tensor = message
        is_right = tensor.device.type == device
        if order == "read":
            is_right &= bool((tensor.cpu() == number).all())
        elif order == "check":
            is_right &= torch.equal(tensor, pattern(len(tensor), number, device))
            held = tensor
        elif order == "change":
            # A copy would not show what the producer has written since.
            is_right &= torch.equal(held, pattern(len(tensor), number, device) + 1)
            held = None
        length = len(tensor) if is_right else None
        del message, tensor
        answers.put(length)


def take_part(index: int, device: str, orders: Any, tensors: Any, answers: Any) -> None:
    if index == 0:
        produce(device, orders, tensors)
    else:
        consume(device, tensors, answers)
        answers.put(None)


def watch(processes: Any) -> None:
    """End the driver if a process fails, since it would wait for its answer."""
    try:
        while not processes.join():
            pass
    except (mp.ProcessRaisedException, mp.ProcessExitedException) as failure:
        print(failure, file=sys.stderr, flush=True)
        os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu checks this script where there is no GPU",
    )
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("this PyTorch finds no GPU")
    name = torch.cuda.get_device_name() if device == "cuda" else "cpu"

    # Of its queues this is the fastest, since it has no thread of its own.
    orders, tensors, answers = (mp.get_context("spawn").SimpleQueue() for _ in range(3))
    arguments = (device, orders, tensors, answers)
    processes = mp.spawn(take_part, arguments, nprocs=2, join=False, daemon=True)
    watcher = threading.Thread(target=watch, args=(processes,), daemon=True)
    watcher.start()

    def ask(order: str, length: int, number: int) -> None:
        orders.put((order, length, number if order == "read" else number % TENSORS))
        check(answers.get(), length)

    def report(workload: str, order: str, length: int) -> dict[str, object]:
        play = partial(ask, order, length)
        seconds = seconds_per_round(play, 2 * REPEAT_SECONDS, REPEAT_SECONDS)
        return {
            "system": "torch",
            "version": torch.__version__,
            "workload": f"{workload}_{device}",
            "value": round(statistics.median(seconds) * 1e6, 4),
            "unit": "us",
            "device": name,
        }

    for size, len_bytes in LENS_BYTES.items():
        length = len_bytes // 4
        ask("make", length, 0)
        line = report(f"handoff_{size}", "take", length)
        for number in range(TENSORS):
            ask("check", length, number)
            ask("change", length, number)
        print(json.dumps(line), flush=True)
    print(json.dumps(report("handoff_read_4k", "read", 1024)), flush=True)

    orders.put(None)
    answers.get()
    orders.put(None)
    watcher.join()


if __name__ == "__main__":
    main()
