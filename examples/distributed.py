"""Train and fit over several ranks: torchrun --standalone --nproc-per-node=2 distributed.py"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fastlin


def loader_of(count: int) -> DataLoader:
    x = torch.randn(count, 16)
    data = TensorDataset(x, x[:, :4].argmax(1))
    return DataLoader(data, 32, sampler=DistributedSampler(data))


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=10))

    torch.manual_seed(0)  # every rank needs the same data sets
    train, held_out, test = loader_of(801), loader_of(201), loader_of(5)
    network = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))
    model = DistributedDataParallel(network.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(3):
        train.sampler.set_epoch(epoch)
        for x, y in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()

    posterior = fastlin.fit(model, train, "classification").calibrate(held_out)
    prediction = posterior.predict(test)  # every rank gets all five, in the data set's order
    verdict = fastlin.guard(model, train, held_out).check(test)
    if dist.get_rank() == 0:
        print(posterior.explain(), prediction.variance, verdict.p_value, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
