"""The reductions, and the names of Ray's backends."""

import enum


class ReduceOp(enum.Enum):
    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3


class Backend:
    """Either may be named. The tensors' device decides what is used."""

    NCCL = "nccl"
    GLOO = "gloo"
