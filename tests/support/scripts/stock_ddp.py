"""DistributedDataParallel as anyone would write it, plain and with each of its complications."""

import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn


class Net(nn.Module):
    def __init__(self, norm, spare):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 300), nn.BatchNorm1d(300) if norm else nn.Identity(), nn.Linear(300, 2))
        self.spare = nn.Linear(2, 2) if spare else nn.Identity()

    def forward(self, x):
        return self.spare(self.body(x)) if dist.get_rank() == 1 else self.body(x)


def train(norm=False, spare=False, accumulate=1):
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(Net(norm, spare), find_unused_parameters=spare, bucket_cap_mb=0.002)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(1, 7):
        with model.no_sync() if step % accumulate else nullcontext():
            nn.functional.mse_loss(model(x := torch.randn(8, 5)), x[:, :2]).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.module.state_dict()


rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", init_method=os.environ.get("RENDEZVOUS"), rank=rank, world_size=workers)
torch.save([train(), train(norm=True), train(spare=True), train(accumulate=3)], f"{sys.argv[1]}-{rank}.pt")
dist.destroy_process_group()
