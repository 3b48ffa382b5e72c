"""A process's data-parallel rank and pipeline stage, from a torch DeviceMesh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from feedline._wire import FIELDS
from feedline.errors import InvalidError

_DATA = {
    "dp",
    "ddp",
    "fsdp",
    "data",
    "batch",
    "replicate",
    "shard",
    "dp_replicate",
    "dp_shard",
    "data_parallel",
}
_PIPELINE = {"pp", "pipe", "pipeline", "pipeline_parallel"}
_PEERS = {
    "tp",
    "cp",
    "sp",
    "mp",
    "tensor",
    "context",
    "sequence",
    "model",
    "tensor_parallel",
    "context_parallel",
}


@dataclass(frozen=True)
class MeshCoordinates:
    """Which dimensions of a mesh divide the data, and which the model's layers."""

    mesh: Any
    data: list[int]
    pipeline: int | None

    @classmethod
    def of(
        cls, mesh: Any, data_dims: Sequence[str] | None, pipeline_dim: str | None
    ) -> "MeshCoordinates":
        """Tell the dimensions apart by their usual names, unless they are given."""
        if mesh.get_coordinate() is None:
            raise InvalidError("This process is not in the mesh.")
        names = list(mesh.mesh_dim_names or (["dp"] if mesh.ndim == 1 else []))
        if not names:
            raise InvalidError("The mesh's dimensions need names. Give it mesh_dim_names.")
        if pipeline_dim is None:
            pipeline_dim = next((name for name in names if name.lower() in _PIPELINE), None)
        if data_dims is None:
            known = _DATA | _PEERS
            if odd := [n for n in names if n.lower() not in known and n != pipeline_dim]:
                raise InvalidError(
                    f"It is not clear whether the mesh's dimension {odd[0]!r} divides the data. "
                    "Pass data_dims=[...] with the names of those that do."
                )
            data_dims = [name for name in names if name.lower() in _DATA]
        wanted = [data_dims] if isinstance(data_dims, str) else data_dims
        if absent := {*wanted, pipeline_dim or names[0]} - set(names):
            raise InvalidError(f"The mesh has no dimension {absent.pop()!r}. It has {names}.")
        if pipeline_dim in wanted:
            raise InvalidError(
                f"{pipeline_dim!r} holds pipeline stages, which share their batches. "
                "Take it out of data_dims."
            )
        data = [index for index, name in enumerate(names) if name in wanted]
        return cls(mesh, data, None if pipeline_dim is None else names.index(pipeline_dim))

    @property
    def rank(self) -> int:
        """The data-parallel rank: for two dimensions, replicate x shard size + shard."""
        rank = 0
        for dim in self.data:
            rank = rank * self.mesh.size(dim) + self.mesh.get_coordinate()[dim]
        return rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return math.prod(int(self.mesh.size(dim)) for dim in self.data)

    @property
    def is_inner_stage(self) -> bool:
        """Whether it is in a pipeline stage that sees neither inputs nor labels."""
        dim = self.pipeline
        return dim is not None and 0 < self.mesh.get_coordinate()[dim] < self.mesh.size(dim) - 1

    def fields(self, fields: Any, inner_fields: Any) -> Any:
        """Return the keys that this stage gets. See `Loader.from_mesh`."""
        if not self.is_inner_stage:
            return fields
        if inner_fields is not None:
            return inner_fields
        # No outer stage could do with these alone, so they are meant for this one.
        is_for_attention = isinstance(fields, list | tuple) and all(f in FIELDS[2:] for f in fields)
        return fields if is_for_attention else []

    def peer_group(self) -> Any:
        """Make the group of the processes that get these very batches, unless this one is alone.

        Every process must call it.
        """
        import torch.distributed as dist

        apart = [*self.data, *([] if self.pipeline is None else [self.pipeline])]
        together = [dim for dim in range(self.mesh.ndim) if dim not in apart]
        size = math.prod(self.mesh.size(dim) for dim in together)
        if size == 1:
            return None
        if self.mesh.size() != dist.get_world_size():
            raise InvalidError(
                f"broadcast needs the mesh of all {dist.get_world_size()} processes, and this one "
                f"has {self.mesh.size()}. Pass the whole mesh, not a slice of it."
            )
        groups = self.mesh.mesh.permute(*apart, *together).reshape(-1, size).tolist()
        # The process that pulls has the timeout that counts; a dead peer is noticed at once.
        return dist.new_subgroups_by_enumeration(groups, timedelta(days=7), "gloo")[0]
