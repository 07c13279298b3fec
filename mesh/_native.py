"""The compiled extension, as `C`. Importing this module compiles it if need be."""

from __future__ import annotations

import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

import torch.distributed

from mesh import _gpu, _portable
from mesh._build import BuildError, ensure_built
from mesh._errors import MeshError
from mesh._integrations.after_import import after_import
from mesh._integrations.dynamo import make_traceable


def _load() -> ModuleType:
    if not _portable.is_linux():
        raise _portable.refusal("this part of mesh")
    try:
        path = ensure_built()
    except BuildError as error:
        raise MeshError(str(error)) from None
    spec = importlib.util.spec_from_file_location("mesh._C", path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise MeshError(
            f"mesh's compiled extension does not load with torch {torch.__version__}. "
            f"Delete {path} to have it compiled again"
        ) from error
    sys.modules[spec.name] = module
    return module


if TYPE_CHECKING:
    from mesh import _C as C
else:
    C = _load()
    _gpu.kernel_file()  # So that a launcher compiles it before any rank starts.
    after_import("torch._dynamo", lambda: make_traceable(C))

__all__ = ["C"]
