"""One-sided reads and writes of another process's memory. See docs/weights.md."""

from mesh._rdma.buffer import RDMABuffer

__all__ = ["RDMABuffer"]
