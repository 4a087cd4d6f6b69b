"""The package's own GPU code, on the CUDA driver's test double.

PyTorch's CUDA side cannot run on that, so these call what it would.
"""

import ctypes
import os
import weakref

import pytest

import stayput
from stayput import _native, get, remote

pytestmark = [
    pytest.mark.skipif(
        "STAYPUT_DOUBLE_DEVICES" not in os.environ,
        reason="it needs tests/gpu/use-double",
    ),
    pytest.mark.usefixtures("job"),
]


def test_the_machines_gpus_are_listed_before_any_is_asked_for():
    gpus = int(os.environ["STAYPUT_DOUBLE_DEVICES"])
    assert stayput.cluster_resources()["GPU"] == gpus
    assert stayput.available_resources()["GPU"] == gpus


@pytest.mark.parametrize("leave", ["0", "1"])
@pytest.mark.parametrize(("of_node", "ids"), [(None, "0123"), ("3, 1", "13")])
def test_gpus_are_known_by_number_as_in_ray(run, of_node, ids, leave):
    script = """
import os, stayput
@stayput.remote(num_cpus=0, num_gpus=1)
class User:
    def seen(self):
        (gpu,), visible = stayput.get_gpu_ids(), os.environ.get("CUDA_VISIBLE_DEVICES")
        assert stayput.get_runtime_context().get_accelerator_ids()["GPU"] == [str(gpu)]
        return gpu, visible
users = [User.remote() for _ in range(int(stayput.cluster_resources()["GPU"]))]
print(sorted(stayput.get([it.seen.remote() for it in users])))
"""
    env = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": leave}
    env |= {"CUDA_VISIBLE_DEVICES": of_node} if of_node else {}
    expected = [(int(it), of_node if leave == "1" else it) for it in ids]
    assert run(script, env=env).splitlines()[-1] == str(expected)


class Block:
    pass


@remote(num_gpus=0.5)
class Allocator:
    def __init__(self):
        self.library = ctypes.CDLL(_native.__file__)
        self.library.stayput_pool_allocate.restype = ctypes.c_void_p

    def allocate(self, len_bytes):
        return self.library.stayput_pool_allocate(ctypes.c_size_t(len_bytes), 0, None)

    def free(self, address):
        address = ctypes.c_void_p(address)
        self.library.stayput_pool_free(address, ctypes.c_size_t(0), 0, None)
        return _native.is_in_pool(address.value)

    def send(self, address, data):
        driver, block = ctypes.CDLL("libcuda.so.1"), Block()
        place, len_bytes = ctypes.c_uint64(address), ctypes.c_size_t(len(data))
        assert driver.cuMemcpyHtoDAsync_v2(place, data, len_bytes, None) == 0
        self.block = weakref.ref(block)
        return _native.part_of_pool(address, len(data), "u8", [len(data)], block)

    def keeps_block(self):
        return self.block() is not None


def test_a_block_of_a_pool_is_sent_where_it_lies_and_kept_until_its_ref_goes(until):
    allocator = Allocator.remote()
    segment = get(allocator.allocate.remote(2 << 20))
    ref = allocator.send.remote(segment + 512, b"stay put")
    assert bytes(get(ref).tolist()) == b"stay put"
    assert get(allocator.keeps_block.remote())
    del ref
    until(lambda: not get(allocator.keeps_block.remote()))
    assert not get(allocator.free.remote(segment))


def test_a_full_gpu_is_a_null_pointer():
    assert get(Allocator.remote().allocate.remote(1 << 50)) is None
