"""Programs for torchrun, in the processes of a mesh. See docs/jobs.md."""

from mesh._job.spmd import SPMDActor, setup_torch_elastic_env, setup_torch_elastic_env_async

__all__ = ["SPMDActor", "setup_torch_elastic_env", "setup_torch_elastic_env_async"]
