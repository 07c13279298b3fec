"""What NVIDIA's own headers and compiler say about mesh's GPU code."""

import ctypes.util
import sysconfig
from pathlib import Path

import pytest
from support.system import ROOT, run

import mesh as mon
from mesh import _build

NVCC = _build.find_nvcc()
NCCL_HEADERS = Path(sysconfig.get_path("purelib")) / "nvidia" / "nccl" / "include"
needs_toolkit = pytest.mark.skipif(NVCC is None, reason="there is no CUDA toolkit")


@needs_toolkit
@pytest.mark.parametrize("library", ["CUDA", "NCCL"])
def test_our_declarations_match_the_header(library):
    if library == "NCCL" and not NCCL_HEADERS.exists():
        pytest.skip("there is no nccl.h: pip install nvidia-nccl-cu13")
    source = Path(__file__).with_name("declarations.cpp")
    flags = ["-std=c++20", f"-DCHECK_{library}", f"-I{ROOT / 'csrc'}", f"-I{NCCL_HEADERS}"]
    assert run(NVCC, *flags, "-c", source, "-o", "/dev/null").stderr == ""


@needs_toolkit
@pytest.mark.timeout(300)
@pytest.mark.programs
def test_nvcc_compiles_the_kernel_for_sm_80_and_sm_90():
    kernel = _build.ensure_kernel().read_bytes()
    assert b"mesh_reduce" in kernel and b"sm_80" in kernel and b"sm_90" in kernel


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="there is a driver")
def test_a_missing_driver_is_named():
    from mesh._native import C

    with pytest.raises(mon.MeshError, match=r"could not load libcuda.so.1.*NVIDIA's driver"):
        C.load_cuda_driver()
