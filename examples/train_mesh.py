"""Train on a data x tensor parallel mesh. Run it again, on any such mesh, and it goes on.

feedline serve examples/job.yaml
torchrun --nproc-per-node 4 examples/train_mesh.py --tensor 2 --broadcast --steps 200
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from feedline import Loader


def train(mesh: DeviceMesh, loader: Loader, steps: int, checkpoint: Path) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(258, 16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 258))
    parallelize_module(model, mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)  # It has no state.
    state = {"model": model, "loader": loader}
    if checkpoint.exists():
        dcp.load(state, checkpoint_id=checkpoint)

    for batch in islice(loader, max(steps - loader.step, 0)):
        logits, labels = model(batch["input_ids"][:, :-1].flatten()), batch["labels"][:, 1:]
        loss = nn.functional.cross_entropy(logits, labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if loader.step % 50 == 0 and dist.get_rank() == 0:
            print(f"step {loader.step}: loss {loss.item():.3f}", flush=True)
    dcp.save(state, checkpoint_id=checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="localhost:7470", help="the server's gRPC address")
    parser.add_argument("--job", default="example", help="a job with the `bytes` tokenizer")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop before")
    parser.add_argument("--tensor", type=int, default=2, help="the tensor parallel size")
    parser.add_argument("--broadcast", action="store_true", help="read once for each data rank")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints/mesh"))
    args = parser.parse_args()

    dist.init_process_group("gloo")
    shape = dist.get_world_size() // args.tensor, args.tensor
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    with Loader.from_mesh(
        args.address, args.job, mesh, broadcast=args.broadcast, start_step=0
    ) as loader:
        train(mesh, loader, args.steps, args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
