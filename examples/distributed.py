"""Train an optimized model under DDP and FSDP2, beside an untouched twin.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Each rank takes one GPU. With none, the ranks take a few steps on the CPU through Triton's interpreter.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import DEVICE, GPU, arguments, now, positive, save
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import mlpfuse


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)).to(
        DEVICE
    )


def distribute(model, strategy):
    if strategy == "ddp":
        return DistributedDataParallel(model)
    # Shard the module that holds the chain. Sharding each Linear is also right, but is not fused.
    return fully_shard(model, mesh=init_device_mesh(DEVICE.type, (dist.get_world_size(),)))


def train(model, rows, steps):
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(rows, 32, device=DEVICE)
    target = x[:, :3].sin()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(1 + steps):
        if step == 1:  # The first step compiles.
            start = now()
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
            y = model(x)
        loss = F.mse_loss(y.float(), target)
        loss.backward()
        optimizer.step()
    return {"us": 1e6 * (now() - start) / steps, "loss": loss.item()}


def compare(strategy, options):
    model = mlpfuse.optimize(network(), force=not GPU)  # Optimize first, then distribute.
    fused = train(distribute(model, strategy), options.rows, options.steps)
    eager = train(distribute(network(), strategy), options.rows, options.steps)
    backend = mlpfuse.activity(model).chains[0].backend
    if dist.get_rank() == 0:
        for name, result in {"eager": eager, f"mlpfuse on {backend}": fused}.items():
            print(f"{strategy:>4} {name:>17}: loss {result['loss']:.5f}, {result['us']:.0f} us a step")
    return {"eager": eager, "mlpfuse": fused, "backend": backend}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--rows", type=positive, default=1 << 20 if GPU else 64, help="for each rank")
    parser.add_argument("--steps", type=positive, default=200 if GPU else 3)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with: torchrun --standalone --nproc-per-node N examples/distributed.py")
    if GPU:
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            parser.error(f"each rank needs a GPU, and this machine has {torch.cuda.device_count()}")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if GPU else "gloo")
    figures = {strategy: compare(strategy, options) for strategy in ("ddp", "fsdp")}
    if dist.get_rank() == 0:
        save(options.out, "distributed", figures | {"ranks": dist.get_world_size(), "rows": options.rows})
    dist.destroy_process_group()
