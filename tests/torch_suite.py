"""Runs torch's own distributed tests on the backend "mesh". Run with `make test-torch`.

Arguments choose tests by name, as for unittest.
"""

import multiprocessing
import os
import tempfile
import unittest

os.environ |= {"BACKEND": "mesh", "WORLD_SIZE": "3", "OMP_NUM_THREADS": "1"}
if __name__ == "__main__":
    folder = tempfile.TemporaryDirectory()
    os.environ["TEMP_DIR"] = folder.name
    for name in ("barrier", "test_dir"):
        os.mkdir(os.path.join(folder.name, name))

from torch.testing._internal.common_distributed import DistTestCases

# torch runs these parts of its suite only for backends that it has been told about.
for feature in ("ddp", "subgroup"):
    DistTestCases.backend_feature[feature].add("mesh")

from torch.testing._internal.distributed import distributed_test  # noqa: E402

import mesh._session  # noqa: E402, F401


class Mesh(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Forked from this process, the ranks start in milliseconds.
        self._start_processes(multiprocessing.get_context("fork").Process)


if __name__ == "__main__":
    with folder:
        unittest.main()
