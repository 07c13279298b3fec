"""Jobs: hosts on which to start actors. See docs/jobs.md."""

from mesh._job.base import Job, JobState
from mesh._job.process_job import ProcessJob
from mesh._job.ray_job import RayJob
from mesh._job.slurm_job import SlurmJob
from mesh._job.torchrun_job import TorchrunJob

__all__ = ["Job", "JobState", "ProcessJob", "RayJob", "SlurmJob", "TorchrunJob"]
