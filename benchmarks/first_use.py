"""How long the first use compiles, beside a file that only includes torch/extension.h."""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from tables import ROOT, table
from torch.utils.cpp_extension import include_paths

ROUNDS = 2


def compile_mesh(folder):
    environment = os.environ | {"MESH_CACHE_DIR": str(folder), "MESH_WERROR": "0"}
    command = [sys.executable, ROOT / "mesh/_build.py"]
    subprocess.run(command, env=environment, check=True, capture_output=True)


def compile_header(folder):
    (source := folder / "empty.cpp").write_text("#include <torch/extension.h>\n")
    folders = [f"-isystem{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-fPIC", *folders, "-c", source]
    subprocess.run(command, cwd=folder, check=True)


seconds = {compile_mesh: [], compile_header: []}
for _ in range(ROUNDS):
    for step, times in seconds.items():
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            step(Path(folder))
            times.append(time.perf_counter() - start)
ours, header = map(statistics.median, seconds.values())
cells = [f"{statistics.median(t):.0f} ({min(t):.0f} to {max(t):.0f})" for t in seconds.values()]
print(table(["mesh, s", "the header alone, s", "ratio"], [[*cells, f"{ours / header:.2f}"]]))
