"""The peak memory that gradient sync adds, on 2 ranks. Run with plain python."""

import resource

import torch
from torch import nn

import mesh as mon

LAYERS, WIDTH = 8, 2048
GRADIENT_BYTES = LAYERS * WIDTH * WIDTH * 4
WAYS = {
    "no communication": (lambda model: model, "0"),
    "`mon.distribute`": (mon.distribute, "0"),
    "`mon.distribute`, overlapped": (mon.distribute, "1"),
    "DDP on mesh": (nn.parallel.DistributedDataParallel, "0"),
}


def peak_bytes(rank, wrap):
    mon.init()
    model = wrap(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(4, WIDTH)).sum().backward()
        optimizer.step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


peaks = {
    # A fixed threshold makes malloc give freed tensors back, so that the peak is of live ones.
    way: max(
        mon.spawn(
            peak_bytes,
            (wrap,),
            2,
            env={"MESH_OVERLAP": overlap, "MALLOC_MMAP_THRESHOLD_": "1048576"},
        )
    )
    for way, (wrap, overlap) in WAYS.items()
}
alone = peaks.pop("no communication")
print(f"| | extra peak memory, in copies of the {GRADIENT_BYTES >> 20} MiB of gradients |")
print("| --- | --- |")
for way, peak in peaks.items():
    print(f"| {way} | {(peak - alone) / GRADIENT_BYTES:.2f} |")
