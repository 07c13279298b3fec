"""Builds manylinux wheels into dist/: one for each Python, with an extension for each torch."""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "wheels"
PLATFORM = "manylinux_2_28_x86_64"  # torch's own wheels ask for the same.
COMPILER = ["gxx_linux-64=12", "sysroot_linux-64=2.28", "patchelf"]
OLDEST_LIBSTDCXX = ["libstdcxx-ng=7.5"]  # The newest whose symbols that platform allows.
TORCH_LIBRARIES = ["libc10.so", "libshm.so", "libtorch_cpu.so", "libtorch_python.so"]


def run(*command, **environment):
    subprocess.run(list(map(str, command)), check=True, env=os.environ | environment)


def conda_environment(name, packages):
    folder = WORK / name
    if not (complete := folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        channel = ["--override-channels", "-c", "conda-forge"]
        run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, *channel, *packages)
        complete.touch()
    return folder


def unpack_torch(release, folder):
    """Takes from torch's wheel what compiling needs, without the gigabytes that it depends on."""
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
    run(sys.executable, "-m", "pip", *download, f"torch=={release}")
    needed = ("torch/include/", "torch/version.py", *(f"torch/lib/{n}" for n in TORCH_LIBRARIES))
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(needed)])
    return folder / "torch"


def build_for_this_python(releases, scratch):
    builder = runpy.run_path(str(ROOT / "mesh" / "_build.py"))
    tools = conda_environment("compiler", COMPILER) / "bin"
    libstdcxx = conda_environment("libstdcxx", OLDEST_LIBSTDCXX) / "lib" / "libstdc++.so.6"
    os.environ["CXX"] = str(tools / "x86_64-conda-linux-gnu-g++")
    os.environ["PATH"] = f"{tools}{os.pathsep}{os.environ['PATH']}"
    for flags in ("CXXFLAGS", "LDFLAGS"):  # They may tie the code to this machine.
        os.environ.pop(flags, None)

    (extensions := scratch / "extensions").mkdir()
    for release in releases:
        print(f"Compiling for Python {sys.version.split()[0]} and torch {release}", flush=True)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            torch = unpack_torch(release, Path(folder))
            # All of them share a build folder, so that the engine is compiled only once.
            library = builder["make_extension"](WORK / "cmake", torch, libstdcxx.resolve())
            name = builder["portable_name"](torch)
        run("patchelf", "--remove-rpath", library)  # conda's compiler adds its own folder.
        (extensions / name).write_bytes(builder["with_checksum"](library.read_bytes()))

    build = ["wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, ROOT]
    run(sys.executable, "-m", "pip", *build, _MESH_PORTABLE=str(extensions))
    # This fails if an extension needs more than the platform promises, apart from torch itself.
    repair = ["repair", "--plat", PLATFORM, "--only-plat", "--wheel-dir", ROOT / "dist"]
    excluded = [f"--exclude={name}" for name in TORCH_LIBRARIES]
    run(sys.executable, "-m", "auditwheel", *repair, *excluded, *scratch.glob("*.whl"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", help="by default, the Python that runs this")
    parser.add_argument("--torch", nargs="+", required=True)
    arguments = parser.parse_args()
    if not shutil.which("micromamba"):
        sys.exit("Building wheels needs micromamba: see https://mamba.readthedocs.io")
    WORK.mkdir(parents=True, exist_ok=True)
    if not arguments.python:
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            build_for_this_python(arguments.torch, Path(scratch))
    for version in arguments.python or []:
        environment = conda_environment(f"python-{version}", [f"python={version}", "pip"])
        python = environment / "bin" / "python"
        run(python, "-m", "pip", "install", "--quiet", "auditwheel", "cmake", "ninja")
        run(python, __file__, "--torch", *arguments.torch)


if __name__ == "__main__":
    main()
