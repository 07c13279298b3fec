"""Each rank passes a tensor to the next. Run with: mesh run -n 4 examples/ring.py"""

import torch

import mesh as mon

mon.init()
rank, n = mon.get_rank(), mon.get_world_size()

mine = torch.full((4,), float(rank))
received = torch.empty(4)
mon.send(mine, (rank + 1) % n)  # Every rank sends first, and none hangs.
sender = mon.recv(received, (rank - 1) % n)

print(f"rank {rank} of {n} got {received.tolist()} from rank {sender}")
