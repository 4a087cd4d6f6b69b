"""The `gloo` system: `torch.distributed` between two processes.

A round sets the first and the last element of its input, and checks those of
its result. The first rank times the rounds. The second plays along until the
number that it finds in its tensor is not a round's.
"""

import multiprocessing
import tempfile
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from measure import Figure, check, main, seconds_per_round
from workloads import ELEMENT_BYTES

STOP = -1
SIZES_BYTES = {"4k": 4 << 10, "64m": 64 << 20}


class Rank:
    def __init__(self, rank: int, store: str, size_bytes: int) -> None:
        # As torchrun does for several ranks on one machine.
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
        self.rank = rank
        self.tensor = torch.zeros(size_bytes // ELEMENT_BYTES)
        # Indexing through NumPy costs far less than through PyTorch.
        self.elements = self.tensor.numpy()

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
        return self.marked() - 1


Round = Callable[[Rank, int], int]


def play_along(play: Round, store: str, size_bytes: int) -> None:
    rank = Rank(1, store, size_bytes)
    while play(rank, 0) != STOP:
        pass
    dist.destroy_process_group()


def run(play: Round, size_bytes: int) -> Figure:
    with tempfile.TemporaryDirectory() as folder:
        store = f"{folder}/store"
        second = multiprocessing.get_context("spawn").Process(
            target=play_along, args=(play, store, size_bytes), daemon=True
        )
        second.start()
        rank = Rank(0, store, size_bytes)
        seconds = seconds_per_round(lambda number: check(play(rank, number), number))
        play(rank, STOP)
        dist.destroy_process_group()
        second.join()
    check(second.exitcode, 0)
    return Figure.micros(seconds)


def hop() -> Figure:
    """One send and its receive, which is half of a round trip."""
    there_and_back = run(Rank.sendrecv, SIZES_BYTES["4k"])
    return there_and_back._replace(value=there_and_back.value / 2)


if __name__ == "__main__":
    workloads = {
        f"{play.__name__}_{size}": partial(run, play, size_bytes)
        for play in (Rank.sendrecv, Rank.allreduce)
        for size, size_bytes in SIZES_BYTES.items()
    }
    main("gloo", "torch", {**workloads, "hop_4k": hop, "hop_4k_group": hop})
