"""PyTorch on a real GPU. The packed GPU folder runs these."""

import pytest
import torch

import stayput
from stayput import get, remote
from stayput.experimental import wait_tensor_freed
from stayput.weights import Publisher, Replica

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU"),
    pytest.mark.usefixtures("job"),
]

# About a tenth of a second.
SLOW_CYCLES = 200_000_000


@remote(num_gpus=0.25)
class Holder:
    def run(self, function, *arguments):
        return function(self, *arguments)


@pytest.fixture(scope="module")
def holders(job):
    return [Holder.remote(), Holder.remote()]


def seen(_, tensor):
    return tensor.device.type, tensor.dtype, tensor.float().unique().tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int64])
def test_a_tensor_arrives_on_the_readers_gpu_or_on_its_host(holders, dtype):
    def make(_):
        return torch.full((300, 400), 2, device="cuda").to(dtype).T

    ref = holders[0].run.remote(make)
    assert get(holders[1].run.remote(seen, ref)) == ("cuda", dtype, [2])
    assert seen(None, get(ref)) == ("cpu", dtype, [2])


def test_neither_side_sees_the_others_writes(holders):
    def make(holder):
        holder.tensor = torch.ones(1 << 20, device="cuda")
        return holder.tensor

    ref = holders[0].run.remote(make)
    get(holders[0].run.remote(lambda holder: holder.tensor.zero_().numel()))
    assert get(holders[1].run.remote(lambda _, it: seen(_, it.mul_(3)), ref))[2] == [3]
    assert get(holders[1].run.remote(seen, ref))[2] == [1]


def test_a_tensor_is_sent_after_the_current_streams_work(holders):
    def make(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(1 << 20, device="cuda")
            torch.cuda._sleep(SLOW_CYCLES)
            return [stayput.put(tensor.add_(5))]

    (ref,) = get(holders[0].run.remote(make))
    assert get(holders[1].run.remote(seen, ref))[2] == [5]


@pytest.mark.parametrize("source", ["empty", "mem_pool"])
def test_the_runtimes_memory_is_sent_with_no_copy(holders, source):
    def make(holder):
        holder.pool = stayput.mem_pool()
        with torch.cuda.use_mem_pool(holder.pool):
            empty = stayput.empty if source == "empty" else torch.empty
            holder.tensor = empty(1 << 20, device="cuda").fill_(4)
        return holder.tensor

    def is_freed(holder, timeout):
        try:
            wait_tensor_freed(holder.tensor, timeout)
        except TimeoutError:
            return False
        return True

    ref = holders[0].run.remote(make)
    assert get(holders[1].run.remote(seen, ref))[2] == [4]
    assert not get(holders[0].run.remote(is_freed, 0.05))
    del ref
    assert get(holders[0].run.remote(is_freed, 30))


def test_a_pool_does_not_reuse_a_block_that_has_been_sent(holders):
    def make(holder, value):
        if not hasattr(holder, "reused"):
            holder.reused = stayput.mem_pool()
        with torch.cuda.use_mem_pool(holder.reused):
            return torch.full((1000,), value, device="cuda")

    refs = [holders[0].run.remote(make, value) for value in range(5)]
    values = [get(holders[1].run.remote(seen, ref))[2] for ref in refs]
    assert values == [[0], [1], [2], [3], [4]]


def test_a_replica_follows_a_trainer(holders):
    def train(holder, step):
        if step == 1:
            holder.weight = torch.zeros(512, 512, device="cuda")
            holder.publisher = Publisher("layer")
        holder.weight[step] = step
        holder.publisher.publish(step, {"weight": holder.weight})

    def serve(holder):
        if not hasattr(holder, "replica"):
            options = {"bias": False, "device": "cuda", "dtype": torch.bfloat16}
            holder.layer = torch.nn.Linear(512, 512, **options)
            holder.replica = Replica("layer", holder.layer)
        return holder.replica.sync().step, holder.layer.weight.float().sum().item()

    for step, total in [(1, 1), (2, 3), (3, 6)]:
        get(holders[0].run.remote(train, step))
        assert get(holders[1].run.remote(serve)) == (step, total * 512)
