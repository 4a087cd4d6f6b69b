"""The PyTorch half of `rust_driver.rs`."""

from typing import Any

import torch

import stayput
from stayput.weights import Replica


class Generator:
    def __init__(self, weights: str, width: int) -> None:
        self.layer = torch.nn.Linear(width, width, bias=False)
        self.replica = Replica(weights, self.layer)

    def sync(self) -> int:
        return self.replica.sync().step

    @torch.no_grad()
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)

    def report(self, x: torch.Tensor, scorer: Any) -> float:
        """Has a Rust actor score the output."""
        return float(stayput.get(scorer.score.remote(self.forward(x), scale=0.1)))
