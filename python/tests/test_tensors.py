import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

import stayput
from stayput import get, put, remote
from stayput._handles import RustMethod
from stayput.util import collective
from stayput.weights import Publisher, Replica, VersionError

pytestmark = pytest.mark.usefixtures("job")

TORCH_DTYPES = "bool uint8 int64 float16 bfloat16 float8_e4m3fn float8_e5m2 complex128"


@remote
class Holder:
    def run(self, function, *arguments):
        return function(self, *arguments)

    def echo(self, value):
        return value


@pytest.fixture(scope="module")
def holders(job):
    return [Holder.remote(), Holder.remote()]


def same(one, other):
    def bits(tensor):
        return tensor.contiguous().reshape(-1).view(torch.uint8)

    alike = (one.dtype, one.shape) == (other.dtype, other.shape)
    return alike and torch.equal(bits(one), bits(other))


@pytest.mark.parametrize("dtype", TORCH_DTYPES.split())
def test_torch_tensors_arrive_as_they_were(holders, dtype):
    large = (torch.rand(300, 400) * 9).to(getattr(torch, dtype))
    tensors = [large, large.T, large[1:3, ::7], large[0, 0], large[:0]]
    for sent in (tensors, tuple(tensors)):
        assert all(map(same, get(holders[0].echo.remote(sent)), tensors))


@pytest.mark.parametrize("dtype", ["f4", ">i2", "M8[s]", "U3", "i1,f8", "O"])
def test_arrays_arrive_as_they_were(holders, dtype):
    array = np.arange(24).reshape(4, 6).astype(dtype)
    for sent in (array, array.T, array[::2, ::-1], array[:0], array[0, :1].reshape(())):
        got = get(holders[0].echo.remote(sent))
        assert (got.dtype, got.shape, got.tolist()) == (
            sent.dtype,
            sent.shape,
            sent.tolist(),
        )


@pytest.mark.parametrize("library", [np, torch])
def test_any_number_of_dimensions_arrives(holders, library):
    sent = library.arange(6).reshape(2, *[1] * 20, 3)
    got = get(holders[0].echo.remote(sent))
    assert (got.shape, got.tolist()) == (sent.shape, sent.tolist())


def test_a_tensor_that_several_threads_copy_arrives_whole():
    array = np.random.default_rng(0).integers(256, size=(17 << 20) + 3, dtype="u1")
    assert np.array_equal(get(put(array[1:])), array[1:])
    assert same(get(put(torch.from_numpy(array))), torch.from_numpy(array))


def test_an_array_cannot_be_made_writable():
    array = get(put(np.zeros(10)))
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


def test_each_tensor_and_ref_of_a_long_list_keeps_its_place(holders):
    refs = [put(at) for at in range(2000)]
    rows = [
        {"ref": ref, f"only {at}": [at / 7, b"\0"], "tensor": torch.tensor([at])}
        for at, ref in enumerate(refs)
    ]
    assert get(holders[0].echo.remote(rows)) == rows


def test_a_value_for_rust_is_made_plain(holders):
    @dataclasses.dataclass
    class Layer:
        weight: torch.Tensor
        sizes: tuple

    weight = torch.nn.Parameter(torch.ones(2))
    sent = [Layer(weight, (np.int8(1), {2})), {(3, 4): Path("a")}, np.arange(2), weight]
    # A call with no header is taken for one of Rust's.
    echo = RustMethod(holders[0]._stayput_native, "echo")
    layer, keyed, array, tied = get(echo.remote(sent))
    assert (layer["sizes"], keyed, array.tolist()) == ([1, [2]], {(3, 4): "a"}, [0, 1])
    assert layer["weight"] is tied
    assert tied.tolist() == [1, 1]


def test_no_tensor_is_in_the_pickle():
    layer = torch.nn.Linear(500, 500)
    pickled, beside = stayput._pickling.dump(
        (layer, layer.state_dict(), np.ones(10**5))
    )
    assert len(pickled) < 5000
    assert sum(it.span_bytes for it in beside) == (500 * 500 + 500) * 4 + 8 * 10**5


def test_tied_weights_arrive_tied(holders):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    for sent in (model.state_dict(), dict(model.state_dict())):
        got = get(holders[0].echo.remote(sent))
        assert got["0.weight"].data_ptr() == got["1.weight"].data_ptr()
    got = get(holders[0].echo.remote(model))
    assert got[0].weight is got[1].weight
    assert got[0].weight.requires_grad


@pytest.mark.parametrize("size", [10, 1 << 20])
def test_neither_side_sees_the_others_writes(holders, size):
    def make(holder):
        holder.tensor = torch.ones(size)
        return holder.tensor

    ref = holders[0].run.remote(make)
    get(holders[0].run.remote(lambda holder: holder.tensor.zero_().numel()))
    assert (
        get(holders[1].run.remote(lambda _, it: it.mul_(3).sum().item(), ref))
        == 3 * size
    )
    assert get(ref).add_(1).sum() == 2 * size
    assert get(ref).sum() == size


def test_memory_from_empty_is_published_with_no_copy():
    tensor = stayput.empty(4, 1 << 16).fill_(1)
    ref = put(tensor[1:])
    assert get(ref).sum() == 3 << 16
    with pytest.raises(TimeoutError):
        stayput.experimental.wait_tensor_freed(tensor, timeout=0.05)
    del ref
    stayput.experimental.wait_tensor_freed(tensor, timeout=60)


def test_a_version_is_a_copy_even_of_memory_from_empty():
    weight, layer = stayput.empty(1, 2).fill_(1), torch.nn.Linear(2, 1, bias=False)
    publisher = Publisher("copied")
    publisher.publish(1, {"weight": weight})
    weight.fill_(9)
    Replica("copied", layer).sync()
    assert layer.weight.tolist() == [[1, 1]]


def test_a_data_loader_forks_inside_an_actor(holders):
    def total(_, rows):
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(rows, batch_size=16, **options)
        return sum(batch.sum().item() for batch in loader)

    assert get(holders[0].run.remote(total, torch.ones(64, 1024))) == 64 * 1024


def test_collectives_work_in_place(holders):
    def member(_, rank):
        collective.init_collective_group(2, rank, "gloo", "pair")
        own = [torch.full((3,), rank + 1.0) for _ in range(4)]
        collective.allreduce(own[0], "pair")
        collective.broadcast(own[1], 1, "pair")
        gathered = [np.zeros(3), np.zeros(3)]
        collective.allgather(gathered, np.full(3, rank + 5.0), "pair")
        collective.reducescatter(own[2], [torch.ones(3), torch.ones(3) * 4], "pair")
        (collective.recv if rank else collective.send)(own[3], 1 - rank, "pair")
        return [float(it[0]) for it in (*own, *gathered)]

    results = get([it.run.remote(member, rank) for rank, it in enumerate(holders)])
    assert results == [[3, 2, 2, 1, 5, 6], [3, 2, 8, 1, 5, 6]]


def test_a_direct_transport_group_runs_collectives_and_its_name_is_reused(holders):
    def add_up(_):
        total = torch.tensor([collective.get_rank("direct") + 1.0])
        collective.allreduce(total, "direct")
        return collective.get_rank("direct"), total.item()

    groups = stayput.experimental.collective
    for members in (holders, holders[::-1]):
        group = groups.create_collective_group(members, "torch_gloo", "direct")
        assert [group.get_rank(it) for it in members] == [0, 1]
        assert get([it.run.remote(add_up) for it in members]) == [(0, 3), (1, 3)]
        groups.destroy_all_collective_groups()


def test_a_replica_updates_a_module_in_place(holders):
    def make(dtype):
        model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
        model[1].weight = model[0].weight
        return model.to(dtype)

    def serve(holder):
        if not hasattr(holder, "replica"):
            holder.model = make(torch.bfloat16)
            holder.replica = Replica("tied", holder.model)
        step = holder.replica.sync().step
        return step, holder.model[1].weight.data_ptr(), holder.model.state_dict()

    trained, publisher, addresses = make(torch.float32), Publisher("tied"), set()
    for step in (1, 2, 3):
        trained[0].weight.data[step] += 1
        expected = {k: v.bfloat16() for k, v in trained.state_dict().items()}
        publisher.publish(step, trained.state_dict())
        trained[1].bias.data += 1
        served, address, state = get(holders[0].run.remote(serve))
        assert served == step
        assert all(same(state[name], it) for name, it in expected.items())
        addresses.add(address)
    assert len(addresses) == 1
    with pytest.raises(VersionError, match="weight has the shape"):
        Replica("tied", torch.nn.Linear(2, 2))


def test_a_replica_reaches_every_user_of_a_tensors_memory(holders, tmp_path):
    def serve(_, how):
        layer, fused = torch.nn.Linear(2, 1, bias=False), torch.zeros(2, 2)
        if how == "view":
            layer.weight.data = fused[1:]
        elif how == "fsdp":
            from torch.distributed.fsdp import fully_shard

            store = f"file://{tmp_path}/store"
            torch.distributed.init_process_group("gloo", store, world_size=1, rank=0)
            fully_shard(layer, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
            layer(torch.ones(2)).sum().backward()
        Replica("shared", layer.state_dict() if how == "dict" else layer).sync()
        return fused.sum().item() if how == "view" else layer(torch.ones(2)).item()

    publisher = Publisher("shared")
    publisher.publish(1, {"weight": torch.tensor([[3.0, 4.0]])})
    for how in ("dict", "view", "fsdp"):
        assert get(holders[1].run.remote(serve, how)) == 7, how
