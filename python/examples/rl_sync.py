"""Two FSDP2 trainers sync a model to two generators, through a trainer's death.

After each step, every generator must give exactly the logits of the trainers' weights,
cast alike. It needs PyTorch and `transformers`.
"""

import argparse
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

import stayput
from stayput.cluster_utils import Cluster
from stayput.exceptions import RayError
from stayput.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from stayput.weights import Publisher, Replica, Version

RANKS = 2
WEIGHTS = "policy"
PROMPT = torch.arange(1, 17).unsqueeze(0)


def load(name: str, dtype: torch.dtype, device: str) -> Any:
    if name != "made-up":
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=101,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype).to(device)


@torch.no_grad()
def logits_of(model: Any) -> torch.Tensor:
    return model(PROMPT.to(model.device)).logits.cpu()


class Trainer:
    def __init__(self, name: str, rank: int, device: str, folder: str) -> None:
        self.name, self.rank, self.device = name, rank, device
        self.folder = Path(folder)

    def join(self, port: int, step: int) -> None:
        """Forms the ranks' process group, and goes back to a step's saved weights."""
        if dist.is_initialized():
            dist.destroy_process_group()
        if self.device == "cuda":
            torch.cuda.set_device(0)
        address = f"tcp://127.0.0.1:{port}"
        # Unlike NCCL, Gloo lets ranks share a GPU, and sees a death at once.
        dist.init_process_group("gloo", address, world_size=RANKS, rank=self.rank)
        self.model = load(self.name, torch.float32, self.device)
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.device)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh)
        if step:
            saved = torch.load(self.folder / f"{step}-{self.rank}")
            for shard, weights in zip(self.shards(), saved, strict=True):
                shard.copy_(weights)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        self.publisher = Publisher(WEIGHTS, self.rank, RANKS)

    def shards(self) -> list[torch.Tensor]:
        return [parameter.detach().to_local() for parameter in self.model.parameters()]

    def step(self, step: int) -> float:
        seed = torch.Generator().manual_seed(step * RANKS + self.rank)
        tokens = torch.randint(100, (1, 16), generator=seed).to(self.device)
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.save(self.shards(), self.folder / f"{step}-{self.rank}")
        (self.folder / f"{step - 2}-{self.rank}").unlink(missing_ok=True)
        return float(loss.detach())

    def publish(self, step: int) -> None:
        self.publisher.publish(step, self.model.state_dict())

    def expected_logits(self) -> torch.Tensor | None:
        """By PyTorch alone: it gathers the shards and casts them."""
        own = {key: it.to_local().cpu() for key, it in self.model.state_dict().items()}
        shards: list[Any] = [None] * RANKS
        dist.all_gather_object(shards, own)
        if self.rank:
            return None
        whole = {key: torch.cat([it[key] for it in shards]) for key in own}
        model = load(self.name, torch.bfloat16, self.device)
        model.load_state_dict(whole)
        return logits_of(model)


class Generator:
    def __init__(self, name: str, device: str) -> None:
        self.model = load(name, torch.bfloat16, device)
        self.replica = Replica(WEIGHTS, self.model)

    def sync(self) -> Version:
        return self.replica.sync()

    def logits(self) -> torch.Tensor:
        return logits_of(self.model)


def join(trainers: list[Any], step: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    stayput.get([trainer.join.remote(port, step) for trainer in trainers])


def check(generators: list[Any], expected: torch.Tensor) -> None:
    for logits in stayput.get([it.logits.remote() for it in generators]):
        if not torch.equal(logits, expected):
            raise SystemExit("a generator's logits are not those of the trainers")


def kill_during_step(trainers: list[Any], step: int) -> None:
    alone = trainers[0].step.remote(step)
    stayput.kill(trainers[1], no_restart=False)
    try:
        stayput.get(alone)
    except RayError:
        print(f"step {step}: trainer 1 was killed, and the step is made again")


def main(name: str, steps: int, device: str, folder: str) -> None:
    gpus = 0 if device == "cpu" else min(1, torch.cuda.device_count() / RANKS)
    if device == "cuda" and not gpus:
        raise SystemExit("PyTorch sees no GPU here; use --device cpu")
    cluster = Cluster()
    cluster.add_node(node_name="trainers", num_cpus=RANKS)
    nodes = [cluster.add_node(node_name=f"generator{at}") for at in range(2)]
    stayput.init(cluster.address)

    def on(node: str) -> dict[str, Any]:
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        return {"scheduling_strategy": strategy, "num_gpus": gpus}

    trainer = stayput.remote(Trainer).options(max_restarts=-1, **on("trainers"))
    trainers = [trainer.remote(name, rank, device, folder) for rank in range(RANKS)]
    generator = stayput.remote(Generator)
    generators = [
        generator.options(**on(node.node_id)).remote(name, device) for node in nodes
    ]
    join(trainers, 0)
    before = None
    for step in range(1, steps + 1):
        if before is not None and step == steps // 2 + 1:
            kill_during_step(trainers, step)
            check(generators, before)
            join(trainers, step - 1)
        loss, _ = stayput.get([it.step.remote(step) for it in trainers])
        start = time.perf_counter()
        stayput.get([it.publish.remote(step) for it in trainers])
        version, _ = stayput.get([it.sync.remote() for it in generators])
        ms = (time.perf_counter() - start) * 1e3
        expected, _ = stayput.get([it.expected_logits.remote() for it in trainers])
        if before is not None and torch.equal(before, expected):
            raise SystemExit("the step has not changed the logits")
        check(generators, before := expected)
        print(
            f"step {version.step}: loss {loss:.3f}, synced in {ms:.0f} ms, logits exact"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M",
        help="a Llama model's name or folder, or made-up",
    )
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as checkpoints:
        main(options.model, options.steps, options.device, checkpoints)
