"""The `gloo` system: `torch.distributed`, with a process for each rank.

A round sets the first and the last element of its input, and checks those of
its result. The first rank times the rounds. The others play along until the
number that they find in their tensor is not a round's.

Gloo goes over TCP on one host too, so a workload across nodes is the same here, and
is measured once.
"""

import itertools
import multiprocessing
import socket
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
import torch.distributed as dist

from measure import Figure, check, main, repeat, seconds_per_round
from workloads import ELEMENT_BYTES, STRIDE_ELEMENTS

STOP = -1
SIZES_BYTES = {"4k": 4 << 10, "8m": 8 << 20, "64m": 64 << 20}
# `tcpi_bytes_acked` and `tcpi_bytes_received`, in the kernel's `tcp_info`.
TCP_COUNTS = struct.Struct("120xQQ")


class Rank:
    def __init__(self, rank: int, ranks: int, store: str, size_bytes: int) -> None:
        # As torchrun does for several ranks on one machine.
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
        self.rank, self.ranks = rank, ranks
        self.tensor = torch.zeros(size_bytes // ELEMENT_BYTES)
        # Indexing through NumPy costs far less than through PyTorch.
        self.elements = self.tensor.numpy()
        # Only an all-gather touches it.
        self.gathered = torch.empty(ranks * len(self.tensor))

    def mark(self, number: int) -> None:
        self.elements[0] = self.elements[-1] = number

    def marked(self) -> int:
        check(self.elements[-1], self.elements[0])
        return int(self.elements[0])

    def sendrecv(self, number: int) -> int:
        if self.rank == 0:
            self.mark(number)
            dist.send(self.tensor, dst=1)
            self.mark(0)
            dist.recv(self.tensor, src=1)
        else:
            dist.recv(self.tensor, src=0)
            dist.send(self.tensor, dst=0)
        return self.marked()

    def allreduce(self, number: int) -> int:
        self.mark(number if self.rank == 0 else 1)
        dist.all_reduce(self.tensor)
        return self.marked() - (self.ranks - 1)

    def allgather(self, number: int) -> int:
        self.mark(number if self.rank == 0 else 1)
        dist.all_gather_single(self.gathered, self.tensor)
        elements = self.gathered.numpy()
        found = int(elements[0])
        check(elements[::STRIDE_ELEMENTS].sum(), found + self.ranks - 1)
        return found

    def broadcast(self, number: int) -> int:
        self.mark(number)
        dist.broadcast(self.tensor, src=0)
        check(self.elements[::STRIDE_ELEMENTS].sum(), self.elements[0])
        # The root would otherwise be done before the others have the bytes.
        dist.barrier()
        return self.marked()


Round = Callable[[Rank, int], int]
Part = Callable[[Rank, Round], Figure]


def timed(rank: Rank, play: Round) -> Figure:
    if rank.rank > 0:
        while play(rank, 0) != STOP:
            pass
        return Figure.micros([])
    seconds = seconds_per_round(lambda number: check(play(rank, number), number))
    play(rank, STOP)
    return Figure.micros(seconds)


def tcp_bytes() -> torch.Tensor:
    """Return what this process has sent and received over its open connections."""
    total = torch.zeros(2, dtype=torch.int64)
    # `fromfd` would leak its copy of any other descriptor.
    for file in list(filter(Path.is_socket, Path("/proc/self/fd").iterdir())):
        with (
            suppress(OSError),
            socket.fromfd(int(file.name), socket.AF_INET, socket.SOCK_STREAM) as it,
        ):
            info = it.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_COUNTS.size)
            total += torch.tensor(TCP_COUNTS.unpack(info))
    return total


def counted(rank: Rank, play: Round) -> Figure:
    """Count the most that any rank sends or receives, as a multiple of its input."""

    def sample() -> float:
        before = tcp_bytes()
        dist.barrier()
        check(play(rank, 2), 2)
        dist.barrier()
        most = (tcp_bytes() - before).max()
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return float(most / rank.tensor.nbytes)

    sample()
    return Figure(repeat(sample), "copies")


@cache
def run(part: Part, play: Round, ranks: int, size_bytes: int) -> Figure:
    def take_part(rank: int) -> None:
        figure = part(Rank(rank, ranks, f"{folder}/store", size_bytes), play)
        dist.destroy_process_group()
        if rank == 0:
            results.put(figure)

    # This process never starts a thread, so it can fork, which spares the imports.
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=take_part, args=(rank,), daemon=True)
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            check(process.exitcode, 0)
    figure: Figure = results.get()
    return figure


def hop() -> Figure:
    """One send and its receive, which is half of a round trip."""
    return run(timed, Rank.sendrecv, 2, SIZES_BYTES["4k"]).per(2)


if __name__ == "__main__":
    workloads: dict[str, Callable[[], Figure]] = {"hop_4k": hop, "hop_4k_group": hop}
    for size, size_bytes in SIZES_BYTES.items():
        for play in (Rank.sendrecv, Rank.allreduce):
            workloads[f"{play.__name__}_{size}"] = partial(
                run, timed, play, 2, size_bytes
            )
        for play, ranks, (ending, part) in itertools.product(
            (Rank.allreduce, Rank.allgather, Rank.broadcast),
            (2, 4, 8),
            {"": timed, "_nodes": timed, "_nodes_bytes": counted}.items(),
        ):
            workloads[f"{play.__name__}{ranks}_{size}{ending}"] = partial(
                run, part, play, ranks, size_bytes
            )
    main("gloo", "torch", workloads)
