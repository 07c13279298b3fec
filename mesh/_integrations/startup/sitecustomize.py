"""`mesh run --drop-in` puts this folder on PYTHONPATH, so that each Python of the job runs this.

mesh is imported only after torch, since a script may first set variables that torch reads. The
children of a rank get it too, as they must where the script starts its own ranks.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _import_mesh() -> None:
    if importlib.util.find_spec("mesh") is None:
        print(f"mesh: {sys.executable} does not have mesh, and keeps Gloo", file=sys.stderr)
    else:
        importlib.import_module("mesh")


def _run_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _hooks = runpy.run_path(os.path.join(os.path.dirname(_FOLDER), "after_import.py"))
    _hooks["after_import"]("torch", _import_mesh)
    _run_hidden_sitecustomize()
