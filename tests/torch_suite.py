"""Runs torch's own distributed tests on the backend "mesh". Run with `make test-torch`.

Arguments choose tests by name, as for unittest.
"""

import multiprocessing
import os
import tempfile
import unittest

# torch chooses its tests by the backend's name, at import. We take those that it runs for Gloo.
os.environ |= {
    "BACKEND": "gloo",
    "WORLD_SIZE": "8",
    "OMP_NUM_THREADS": "1",
}
if __name__ == "__main__":
    folder = tempfile.TemporaryDirectory()
    os.environ["TEMP_DIR"] = folder.name
    for name in ("barrier", "test_dir"):
        os.mkdir(os.path.join(folder.name, name))

from torch.testing._internal.distributed import distributed_test

import mesh._runtime.session  # noqa: F401

distributed_test.BACKEND = os.environ["BACKEND"] = "mesh"


TIED_TO_GLOO = {
    "test_accumulate_gradients_no_sync": "builds its model only for backends that it knows by name",
    "test_barrier_timeout_full_group": "expects Gloo's wording",
    "test_barrier_timeout_group": "expects Gloo's wording",
    "test_ddp_logging_data_cpu": "torch logs every outside backend as 'custom'",
    **dict.fromkeys(
        [f"test_monitored_barrier_{case}" for case in ("gloo", "failure_order", "wait_all_ranks")],
        "dist.monitored_barrier checks the backend's name",
    ),
}


class Mesh(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        for prefix, reason in TIED_TO_GLOO.items():
            if self._testMethodName.startswith(prefix):
                self.skipTest(reason)
        super().setUp()
        # Forked from this process, the ranks start in milliseconds.
        self._start_processes(multiprocessing.get_context("fork").Process)


if __name__ == "__main__":
    with folder:
        unittest.main()
