"""One rank's share of a training run under torchrun. Its arguments are a device and a folder."""

import sys

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import tenon
from tenon._gradients import Tape


def make_model():
    torch.manual_seed(0)
    hidden = (each for _ in range(3) for each in (nn.Linear(16, 16), nn.Tanh()))
    model = nn.Sequential(nn.Embedding(11, 16), *hidden, nn.Linear(16, 11))
    model[-1].weight = model[0].weight
    return model


def train(model, rows):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(1)
    for length in range(5, 10):
        ids, labels = torch.randint(11, (2, 6, length))[:, rows]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids).mT, labels).backward()
        optimizer.step()


def main(device, folder):
    distributed.init_process_group("gloo")
    rank, events, backward = distributed.get_rank(), [], Tape.backward
    model = tenon.torch.Module(make_model(), device=device)
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)

    def send(group, bucket):
        events.append("send")
        return allreduce_hook(group, bucket)

    parallel.register_comm_hook(None, send)
    model.register_forward_pre_hook(lambda *_: events.append("forward"))
    Tape.backward = lambda *arguments: events.append("segment") or backward(*arguments)
    train(parallel, slice(3 * rank, 3 * rank + 3))
    torch.save((model.state_dict(), events), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
