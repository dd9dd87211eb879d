"""An MLP split over chips: each rank runs a kernel on its share of the hidden units, and torch sums the results.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce

import tilefwk as tw
from tilefwk import nn

WIDTH, HIDDEN = 256, 1024


@tw.jit
def mlp_share(
    x: tw.Tensor[tw.float32, "M", WIDTH], up: tw.Tensor[tw.float32, "H", WIDTH], down: tw.Tensor[tw.float32, WIDTH, "H"]
):
    return nn.linear(nn.gelu(nn.linear(x, up)), down)


mlp_share_op = tw.torch_op("example::mlp_share", mlp_share)


@torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
def mlp(x, up, down):
    return x + all_reduce(mlp_share_op(x, up, down), "sum", dist.group.WORLD)


def main():
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # Every rank draws the same weights and inputs.
    up, down = torch.randn(HIDDEN, WIDTH) / WIDTH**0.5, torch.randn(WIDTH, HIDDEN) / HIDDEN**0.5
    shares = up.tensor_split(ranks, 0)[rank].clone(), down.tensor_split(ranks, 1)[rank].contiguous()
    for rows in (37, 200):
        x = torch.randn(rows, WIDTH)
        expected = x + torch.nn.functional.gelu(x @ up.T) @ down.T
        torch.testing.assert_close(mlp(x, *shares), expected, rtol=1e-4, atol=1e-4)
        if rank == 0:
            time = mlp_share.compile().profile(x, *shares).time_us
            print(f"{rows} rows on {ranks} ranks match PyTorch; each rank's kernel is modelled at {time:.1f} us")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
