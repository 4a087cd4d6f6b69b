"""The `torch` system: `index_select` on all cores, into a tensor that it reuses."""

from functools import partial

import numpy as np
import torch

from measure import Figure, check, main, seconds_per_round

ROWS = 2_400_000
WIDTH = 100
IDS = 4_000_000
COUNTS = {"gather_1k": 1000, "gather_100k": 100_000}


def gather(count: int) -> Figure:
    table = torch.arange(ROWS).float()[:, None].expand(ROWS, WIDTH).contiguous()
    mixed = np.arange(IDS, dtype=np.uint64) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 31)) * 0xBF58476D1CE4E5B9
    ids = ((mixed >> 32) % ROWS).astype(np.int64).reshape(-1, count)
    lists = torch.from_numpy(ids).unbind()
    rows = torch.empty(count, WIDTH)
    # Indexing through NumPy costs far less than through PyTorch.
    found = rows.numpy()

    def play(number: int) -> None:
        turn = number % len(lists)
        torch.index_select(table, 0, lists[turn], out=rows)
        ends = found.item(0), found.item(-1)
        check(ends, (ids.item(turn, 0), ids.item(turn, -1)))

    return Figure.micros(seconds_per_round(play))


if __name__ == "__main__":
    main("torch", "torch", {name: partial(gather, n) for name, n in COUNTS.items()})
