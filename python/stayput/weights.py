"""Weight sync for PyTorch: one commit, only the changes, all or nothing."""

from collections.abc import Mapping
from typing import Any

import torch

from . import _native, _session, _tensors
from ._native import Version
from .exceptions import GetTimeoutError, VersionError

__all__ = ["Publisher", "Replica", "Version", "VersionError"]


def _piece(name: str, tensor: Any) -> tuple[Any, list[int]]:
    """This rank's part of a tensor, and where in the whole it starts."""
    if not hasattr(tensor, "to_local"):
        return tensor, [0] * tensor.dim()
    from torch.distributed.tensor import Replicate, Shard

    if any(type(it) not in (Replicate, Shard) for it in tensor.placements):
        raise NotImplementedError(
            f"{name} is placed as {tensor.placements}; redistribute it to Shard and "
            "Replicate first"
        )
    # The interface by which PyTorch's own checkpoints find a shard's place.
    (chunk,) = tensor.__create_chunk_list__()
    return tensor._local_tensor, list(chunk.offsets)


def _dtype(name: str, tensor: Any) -> str:
    if (dtype := _tensors.dtype_name(tensor.dtype)) is None:
        raise TypeError(f"{name} is of {tensor.dtype}, which weight sync does not have")
    return dtype


class Publisher:
    """One of the `ranks` trainers that publish the weights called `name`."""

    def __init__(self, name: str, rank: int = 0, ranks: int = 1) -> None:
        _session.current()
        self._native = _native.Publisher(name, rank, ranks)

    def publish(self, step: int, state_dict: Mapping[str, Any]) -> Version | None:
        """Publishes a copy of this rank's tensors and DTensor shards.

        The step becomes a version once every rank has. The last of them gets it.
        """
        pieces = {name: _piece(name, tensor) for name, tensor in state_dict.items()}
        for name, (local, _) in pieces.items():
            _dtype(name, local)
        # Training goes on in the tensors' own memory, wherever that is.
        own = [local.data for local, _ in pieces.values()]
        copies = _tensors.publish_all(own, may_share=False)
        parts = [
            (name, copy, list(state_dict[name].shape), offsets)
            for (name, (_, offsets)), copy in zip(pieces.items(), copies, strict=True)
        ]
        return self._native.publish(step, parts)


class Replica:
    """Keeps a module's parameters and buffers at one whole version of the weights.

    It waits for their first version. Each tensor keeps its type and its device, and a
    DTensor its shard. With `generator`, `rank` and `ranks`, the replicas that have that
    name move to a version together or not at all.
    """

    def __init__(
        self,
        name: str,
        module: Any,
        *,
        generator: str | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        _session.current()
        if generator is None and (rank, ranks) != (0, 1):
            raise ValueError("rank and ranks need the generator's name")
        tensors = (
            module if isinstance(module, Mapping) else module.state_dict(keep_vars=True)
        )
        # Moving a view, or a DTensor's shard, would leave others the old weights.
        is_module = not isinstance(module, Mapping)
        self._movable = {
            id(it)
            for it in ((*module.parameters(), *module.buffers()) if is_module else ())
            if not hasattr(it, "to_local")
            and it.is_contiguous()
            and it.untyped_storage().nbytes() == it.nbytes
        }
        published = dict(_native.layout(name))
        # Of tensors that are tied, one is fetched, under a name that the trainers have.
        tied: dict[Any, list[str]] = {}
        for key, tensor in tensors.items():
            local = _piece(key, tensor)[0].data
            tied.setdefault(
                _tensors.identity(local) if local.numel() else key, []
            ).append(key)
        self._targets: dict[str, list[Any]] = {}
        wanted = []
        for keys in tied.values():
            key = next((it for it in keys if it in published), keys[0])
            if published.get(key) != list(tensors[key].shape):
                theirs = (
                    f"the shape {published[key]}"
                    if key in published
                    else "no such tensor"
                )
                raise VersionError(
                    f"{key} has the shape {list(tensors[key].shape)} here, and "
                    f"{name!r} has {theirs}"
                )
            local, offsets = _piece(key, tensors[key])
            self._targets[key] = [_piece(it, tensors[it])[0] for it in keys]
            place = str(local.device), list(local.shape), offsets
            wanted.append((key, _dtype(key, local), *place))
        seat = None if generator is None else (generator, rank, ranks)
        self._native = _native.Replica(name, wanted, seat)

    @property
    def version(self) -> Version | None:
        """The one that the module has."""
        return self._native.version()

    def fetch(self, timeout: float | None = None) -> Version:
        """Waits for a newer version and fetches it. The module can serve meanwhile."""
        if (version := self._native.fetch(timeout)) is None:
            raise GetTimeoutError(f"no newer version has come in {timeout} s")
        return version

    def apply(self, version: Version) -> None:
        """Writes a fetched version into the module. Nothing may use that meanwhile.

        The first moves its tensors into memory of the replica's, where they then stay.
        A tensor whose memory may have other users keeps that, and is copied to.
        """
        self._order_streams()
        self._native.apply(version)
        self._order_streams()
        for key, address in self._native.addresses():
            for target in self._targets[key]:
                if target.numel() and target.data_ptr() != address:
                    with torch.inference_mode(target.is_inference()):
                        self._update(target, address)

    def _update(self, target: Any, address: int) -> None:
        place = address, target.nbytes, str(target.device), self._native
        buffer = _tensors.torch_bytes(*place).view(target.dtype).view(target.shape)
        if id(target) in self._movable:
            target.data = buffer
        else:
            target.data.copy_(buffer)

    def _order_streams(self) -> None:
        """Has the runtime's stream and PyTorch's current one wait for each other."""
        if self.version is not None:
            for key, (target, *_) in self._targets.items():
                if target.is_cuda:
                    self._native.track(key, _tensors.current_stream(str(target.device)))

    def sync(self, timeout: float | None = None) -> Version:
        """Fetches the next version and applies it."""
        version = self.fetch(timeout)
        self.apply(version)
        return version
