"""Compiles the extension for the installed torch, once, and finds it again.

setup.py loads this file by path, so it imports nothing else of mesh.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import hashlib
import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# An installed package carries its sources; a checkout has them beside the package.
IN_CHECKOUT = not (PACKAGE / "csrc").is_dir()
SOURCE = PACKAGE.parent if IN_CHECKOUT else PACKAGE
_KERNEL_SOURCES = (
    "CMakeLists.txt",
    "csrc/base/dtype.h",
    "csrc/kernels/operators.h",
    "csrc/kernels/number_formats.h",
    "csrc/kernels/reduce.h",
    "csrc/device/cuda/reduce_kernel.cu",
    "csrc/device/cuda/reduce_kernel.h",
)
# An extension ends in this mark and the CRC-32 of all before it. The loader ignores both.
_CHECKSUM = struct.Struct("<8sI")
_CHECKSUM_MARK = b"mesh-crc"
_FATBIN_MAGIC = 0xBA55ED50
# With these options of Lustre and NFS, flock succeeds but other hosts do not see the lock.
_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}
_WAITING = "mesh: waiting for another process to compile the extension"
_ABANDONED_SECONDS = 24 * 3600


class BuildError(RuntimeError):
    pass


class MissingTool(BuildError):
    pass


def torch_folder() -> Path | None:
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def source_files() -> list[Path]:
    code = (path for path in (SOURCE / "csrc").rglob("*") if path.suffix in (".h", ".cpp", ".cu"))
    return [SOURCE / "CMakeLists.txt", *sorted(code)]


@functools.cache
def source_hash() -> str:
    digest = hashlib.sha256()
    for path in source_files():
        digest.update(path.relative_to(SOURCE).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def _torch_version(torch: Path) -> tuple[str, str]:
    """The version and the commit, read without importing torch."""
    fields = runpy.run_path(str(torch / "version.py"))
    return fields["__version__"], fields.get("git_version", "")


def _loaded_libstdcxx() -> Path:
    """The C++ library that this process has loaded, or else the one that it would load."""
    ctypes.CDLL("libstdc++.so.6")
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    return Path(re.findall(r" (/.*/libstdc\+\+\.so[.\d]*)", maps)[0])


def _target(torch: Path) -> str:
    """Names all that the compiled file depends on, but for mesh's own sources.

    The compiler is no part of that, so a host without one can use what another has compiled.
    """
    identity = [
        (torch / "version.py").read_text(),  # It has the commit and the CUDA version too.
        sysconfig.get_config_var("SOABI"),
        os.confstr("CS_GNU_LIBC_VERSION"),
        _loaded_libstdcxx().name,
    ]
    flags = shlex.split(f"{os.environ.get('CXX', '')} {os.environ.get('CXXFLAGS', '')}")
    if for_processor := [flag for flag in flags if flag.startswith("-m")]:
        # Flags such as -march=native make code that another host may be unable to run.
        features = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)
        identity += [*for_processor, *features[:1]]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
    python = sys.implementation.cache_tag
    return f"torch-{_torch_version(torch)[0]}-{python}-{platform.machine()}-{digest}"


def portable_name(torch: Path) -> str:
    """Names a manylinux wheel's extension, which serves every build of one release of torch."""
    version, commit = _torch_version(torch)
    release, python = version.partition("+")[0], sysconfig.get_config_var("SOABI")
    return f"portable-{release}-{commit[:8]}-{python}-{source_hash()}.so"


def cache_folder() -> Path:
    if chosen := os.environ.get("MESH_CACHE_DIR"):
        return Path(chosen)
    if IN_CHECKOUT:
        return SOURCE / "build"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mesh"


def ensure_built(to_load: bool = True) -> Path:
    """The extension for the installed torch, compiled now if it is missing or damaged."""
    torch = torch_folder()
    if torch is None:
        raise BuildError("mesh needs torch, which is not installed")
    name = f"{_target(torch)}-{source_hash()}.so"
    shipped = [PACKAGE / "prebuilt" / file for file in (portable_name(torch), name)]
    if intact := next(filter(_is_intact, shipped), None):
        return intact
    built = cache_folder() / name
    if to_load:
        _require_executable_mount(built)
    if not _is_intact(built):
        with _build_lock(built.parent) as is_exclusive:
            if not _is_intact(built):
                for damaged in filter(Path.exists, (*shipped, built)):
                    print(f"mesh: {damaged} is damaged, and is built again", file=sys.stderr)
                if not any(map(Path.exists, shipped)):
                    _say_what_is_prebuilt(torch)
                _compile(torch, built, is_exclusive)
    return built


def _say_what_is_prebuilt(torch: Path) -> None:
    releases = sorted(file.name.split("-")[1] for file in PACKAGE.glob("prebuilt/portable-*.so"))
    if releases:
        print(
            f"mesh: this wheel has extensions for the official builds of torch "
            f"{', '.join(releases)}, and none for your torch {_torch_version(torch)[0]}",
            file=sys.stderr,
        )


def with_checksum(library: bytes) -> bytes:
    return library + _CHECKSUM.pack(_CHECKSUM_MARK, zlib.crc32(library))


def _is_intact(extension: Path) -> bool:
    """The loader does not check: a truncated library ends the process with SIGBUS."""
    try:
        data = extension.read_bytes()
    except OSError:
        return False
    body, ending = memoryview(data)[: -_CHECKSUM.size], data[-_CHECKSUM.size :]
    if ending.startswith(_CHECKSUM_MARK):
        return ending == _CHECKSUM.pack(_CHECKSUM_MARK, zlib.crc32(body))
    # A packager's `strip` drops the checksum. An ELF file ends in its table of sections.
    if len(data) < 64 or not data.startswith(b"\x7fELF"):
        return False
    table, entry_bytes, entries = struct.unpack_from("=Q10xHH", data, 40)
    end = table + entry_bytes * entries
    return end <= len(data) and any(data[end - entry_bytes : end])


def _is_whole_kernel(kernel: Path) -> bool:
    try:
        data = kernel.read_bytes()
    except OSError:
        return False
    if len(data) < 16:
        return False
    magic, header_bytes, body_bytes = struct.unpack_from("<I2xHQ", data)
    return bool(magic == _FATBIN_MAGIC and header_bytes + body_bytes <= len(data))


def _require_executable_mount(built: Path) -> None:
    existing = next(path for path in (built, *built.parents) if os.path.exists(path))
    if os.statvfs(existing).f_flag & os.ST_NOEXEC:
        raise BuildError(
            f"mesh's build cache, {built.parent}, is on a file system that is mounted noexec, from "
            "which no extension can be loaded; set MESH_CACHE_DIR to a folder on another"
        )


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    return shutil.which(os.environ.get("MESH_NVCC", "nvcc")) or (
        None if "MESH_NVCC" in os.environ else shutil.which("nvcc", path=f"{home}/bin")
    )


def ensure_kernel() -> Path | None:
    """The GPU's reduce kernel, compiled now if need be; None without an nvcc that can."""
    nvcc = find_nvcc()
    if nvcc is None:
        return None
    # Hosts may have different toolkits under one path.
    digest = hashlib.sha256(f"{os.path.realpath(nvcc)} {os.path.getsize(nvcc)}".encode())
    for path in _KERNEL_SOURCES:
        digest.update((SOURCE / path).read_bytes())
    built = cache_folder() / f"kernel-{digest.hexdigest()[:16]}.fatbin"
    failed = built.with_suffix(".failed")
    if not _is_whole_kernel(built) and not failed.exists():
        try:
            with _build_lock(built.parent) as is_exclusive:
                if not _is_whole_kernel(built) and not failed.exists():
                    _compile_kernel(nvcc, built, failed, is_exclusive)
        except BuildError as error:
            print(f"mesh: {error}. GPU reductions will use torch's operations", file=sys.stderr)
    return built if _is_whole_kernel(built) else None


def _compile_kernel(nvcc: str, built: Path, failed: Path, is_exclusive: bool) -> None:
    print(f"mesh: compiling the GPU kernel with {nvcc}; this happens once", file=sys.stderr)
    try:
        with _build_folder(built.parent, "kernel", is_exclusive) as folder:
            make(folder, "gpu_kernel", MESH_NVCC=nvcc)
            _install((folder / "gpu_kernel.fatbin").read_bytes(), built)
    except BuildError as error:
        failed.write_text(str(error))  # So that no later start waits for the same failure.
        raise BuildError(f"nvcc failed: see {failed}, and delete it to try again") from None


@contextmanager
def _build_lock(folder: Path) -> Iterator[bool]:
    """Keeps out this host's other builds. Yields whether it keeps out those of other hosts too."""
    import fcntl  # Not on every platform that may import this file.

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    except OSError as error:
        raise BuildError(
            f"mesh cannot write its build cache ({error}); set MESH_CACHE_DIR to a writable folder"
        ) from None
    with lock:
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print(_WAITING, file=sys.stderr)
                fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:  # Lustre has no flock, unless it is mounted with that option.
            pass
        else:
            yield _LOCAL_LOCK_OPTIONS.isdisjoint(_mount_options(folder))
            return
    with _host_lock(folder):
        yield False


@contextmanager
def _host_lock(folder: Path) -> Iterator[None]:
    """Holds the name of an abstract socket, which the kernel frees when its owner dies."""
    name = f"\0mesh-build-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:32]}"
    with socket.socket(socket.AF_UNIX) as lock:
        has_waited = False
        while True:
            try:
                lock.bind(name)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            if not has_waited:
                print(_WAITING, file=sys.stderr)
            has_waited = True
            time.sleep(0.1)
        yield


def _mount_options(folder: Path) -> list[str]:
    mounts = map(str.split, Path("/proc/self/mounts").read_text(errors="replace").splitlines())
    options = {Path(fields[1]): fields[3].split(",") for fields in mounts}
    folder = folder.resolve()
    return next((options[path] for path in (folder, *folder.parents) if path in options), [])


def _host_name() -> str:
    """Equal for the processes that _host_lock() keeps apart. Containers may share a host name."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot}{os.stat('/proc/self/ns/net').st_ino}".encode()).hexdigest()[:8]


def _find_tool(name: str) -> str:
    # pip puts cmake and ninja beside the interpreter, which need not be on PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    if found := shutil.which(name, path=path):
        return found
    raise MissingTool(f"mesh needs {name} to compile its extension: pip install {name}")


def _find_compiler() -> str:
    chosen = os.environ.get("CXX")
    for name in [chosen] if chosen else ["c++", "g++", "clang++"]:
        if shutil.which(name.split()[0]):
            return name
    raise BuildError(
        "mesh compiles its extension for your torch and needs a C++20 compiler, but "
        + (f"CXX={chosen} does not exist" if chosen else "found none")
        + ". Install one (apt install g++), or set CXX"
    )


def _compile(torch: Path, destination: Path, is_exclusive: bool) -> None:
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise BuildError(f"mesh needs Python's headers in {headers}: apt install python3-dev")
    _find_compiler(), _find_tool("cmake"), _find_tool("ninja")  # Before promising to compile.
    print(f"mesh: compiling for {_target(torch)}; this happens once", file=sys.stderr, flush=True)
    with _build_folder(destination.parent, _target(torch), is_exclusive) as folder:
        if destination.exists():
            (folder / "_C.so").unlink(missing_ok=True)  # It may be as damaged as its copy.
        library = make_extension(folder, torch, _loaded_libstdcxx())
        _install(with_checksum(library.read_bytes()), destination)


def make_extension(folder: Path, torch: Path, libstdcxx: Path) -> Path:
    """Compiles for this Python, and for processes whose C++ library is `libstdcxx`."""
    make(
        folder,
        "_C",
        MESH_TORCH_DIR=torch,
        MESH_PYTHON_INCLUDE=sysconfig.get_path("include"),
        MESH_LIBSTDCXX=libstdcxx,
        MESH_JOBS=_parallel_jobs(),
    )
    return folder / "_C.so"


def make(folder: Path, target: str, **options: object) -> None:
    """Builds one of CMake's targets."""
    environment = {**os.environ, "CXX": _find_compiler(), "NINJA_STATUS": "[%f/%t] "}
    cmake, ninja = _find_tool("cmake"), _find_tool("ninja")
    options["CMAKE_MAKE_PROGRAM"] = ninja
    options["MESH_WERROR"] = "ON" if os.environ.get("MESH_WERROR") == "1" else "OFF"
    defines = [f"-D{name}={value}" for name, value in options.items()]
    _run([cmake, "-S", str(SOURCE), "-B", str(folder), "-GNinja", *defines], environment)
    _run([ninja, "-C", str(folder), f"-j{_parallel_jobs()}", target], environment)


def _install(contents: bytes, destination: Path) -> None:
    """Synced and then renamed into place, so that nobody loads half a file, even after a crash."""
    partial = destination.with_suffix(f".{_host_name()}.partial")
    with partial.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
    partial.chmod(partial.stat().st_mode | 0o111)
    partial.replace(destination)


@contextmanager
def _build_folder(cache: Path, target: str, is_exclusive: bool) -> Iterator[Path]:
    if is_exclusive and cache == SOURCE / "build":
        yield cache / target  # Kept, so that a developer's next build is incremental.
        return
    # Always a fresh one: the compilers of a killed build may still be writing into theirs.
    prefix = f"building-{_host_name()}-"
    for other in cache.glob("building-*"):
        # Another host may be using its folder, if it has mounted the cache without shared locks.
        with suppress(OSError):
            is_old = time.time() - other.stat().st_mtime > _ABANDONED_SECONDS
            if is_old or other.name.startswith(prefix):
                shutil.rmtree(other, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=cache) as folder:
        yield Path(folder)


def _parallel_jobs() -> int:
    """A compiler takes up to 2 GiB, and in a container the cgroups say how much there is."""
    cgroups = runpy.run_path(str(PACKAGE / "_bootstrap" / "cgroups.py"))
    cores = min([len(os.sched_getaffinity(0)), *cgroups["cpu_quotas"]().values()])
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = min([installed, *cgroups["memory_limits"]()])
    return max(1, int(min(cores, memory // (2 << 30), 16)))


def _run(command: list[str], environment: dict[str, str]) -> None:
    log: list[str] = []
    shown = 0
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            if not (step := re.match(r"\[(\d+)/(\d+)\] (Building|Linking)", line)):
                log.append(line)
            elif (percent := 10 * int(step[1]) // int(step[2]) * 10) > shown:
                shown = percent
                print(f"mesh: compiling, {percent}%", file=sys.stderr, flush=True)
    if process.returncode != 0:
        raise BuildError(
            "mesh could not compile its extension, which needs torch 2.11 or later and a C++20 "
            "compiler (GCC 11, Clang 16 or later):\n" + "".join(log[-200:])
        )


if __name__ == "__main__":
    try:
        print(ensure_built())
    except BuildError as failure:
        sys.exit(str(failure))
