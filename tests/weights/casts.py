"""Compares a folder's files with what PyTorch makes of the matrix in its file w."""

import sys
from pathlib import Path

import torch

ROWS, COLUMNS, SIDE = 300, 270, 128


def read(name: str, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(
        bytearray(Path(sys.argv[1], name).read_bytes()), dtype=dtype
    )


def check(name: str, expected: torch.Tensor) -> None:
    assert torch.equal(read(name, torch.uint8), expected.flatten().view(torch.uint8)), (
        name
    )


def check_quantised(name: str, scales_name: str, cell: tuple[int, int]) -> None:
    maxima = torch.nn.functional.max_pool2d(matrix.abs()[None], cell, ceil_mode=True)[0]
    scales = maxima / torch.tensor(448.0)
    spread = scales.repeat_interleave(cell[0], 0).repeat_interleave(cell[1], 1)
    check(scales_name, scales)
    check(name, (matrix / spread[:ROWS, :COLUMNS]).to(torch.float8_e4m3fn))


matrix = read("w", torch.float32).view(ROWS, COLUMNS)
check("bf16", matrix.bfloat16())
check("f16", matrix.half())
check_quantised("t", "t_scale", (ROWS, COLUMNS))
check_quantised("c", "c_scale", (1, COLUMNS))
check_quantised("b", "b_scale_inv", (SIDE, SIDE))
print("PyTorch agrees")
