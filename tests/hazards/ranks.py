"""One rank of the distributed test: ``python -m tests.hazards.ranks RANK SIZE STORE DEVICE``."""

import copy
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests import shortcuts
from tests.chains import error
from tests.hazards.twins import N_IN, ROWS, Net, Twins, fuse, gradients, infer, sequential
from tests.tcnn import test_networks
from tests.tcnn.test_block import calls, field, forced


def shard(model, mesh, each_linear=False):
    for module in model.modules():
        if each_linear and isinstance(module, nn.Linear):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    grads = [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in gradients(model).values()]
    return infer(model, x), grads, list(model.state_dict())


def check_tcnn(rank, size, device):
    """Each rank has a share of the rows, and their mean gradient is that of all."""
    model, x = field(), torch.rand(size, 8, 3, generator=torch.Generator().manual_seed(0)).to(device)
    plain = copy.deepcopy(model)
    plain.layers.block = plain.layers.shortcut.dispatcher = None
    (expected,) = torch.autograd.grad(plain(x).square().mean(), plain.params)
    in_block = device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    wrapped = DistributedDataParallel(forced(model) if in_block else test_networks.forced(model))
    for _ in range(2):
        model.zero_grad()
        wrapped(x[rank]).square().mean().backward()
        assert error(model.params.grad, expected) < 1e-5
    assert (calls(model)[0] if in_block else test_networks.calls(model)) == 2


def main(rank, size, store, device):
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", f"file://{store}", rank=rank, world_size=size
    )
    mesh = init_device_mesh(device.type, (size,))
    x = torch.randn(size, ROWS, N_IN, generator=torch.Generator().manual_seed(0))[rank].to(device)
    for name, build, wrap, fused in (
        ("ddp", sequential, DistributedDataParallel, True),
        ("fsdp on the parent", Net, partial(shard, mesh=mesh), True),
        ("fsdp on each linear", sequential, partial(shard, mesh=mesh, each_linear=True), False),
    ):
        print(name, flush=True)
        twins = Twins(device, build)
        twins.change(nn.Module.zero_grad)
        spare = copy.deepcopy(twins.plain)
        twins.replace(wrap)
        twins.agree(train, x, fused=fused)

        print(name, "before optimize", flush=True)
        twins.plain, twins.model = wrap(copy.deepcopy(spare)), fuse(wrap(spare))
        twins.agree(train, x, fused=fused)
    check_tcnn(rank, size, device)
    dist.destroy_process_group()
    print("done")


if __name__ == "__main__":
    with shortcuts.taken(fewer_programs=False):  # So that a CPU, too, adds up gradients at the real size.
        main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], torch.device(sys.argv[4]))
