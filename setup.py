"""Puts the C++ sources into the package, and compiles them now if the user's torch is visible."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


def load_builder():
    spec = importlib.util.spec_from_file_location("mesh_builder", ROOT / "mesh" / "_build.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


builder = load_builder()
PORTABLE = os.environ.get("_MESH_PORTABLE")  # A folder of extensions, from tools/wheels.py.
COMPILES = sys.platform == "linux" and builder.torch_folder() is not None


class BuildPackage(build_py):
    def run(self):
        package = Path(self.build_lib) / "mesh"
        shutil.rmtree(package, ignore_errors=True)  # Leftovers would change the source hash.
        super().run()
        if self.editable_mode:
            return
        for source in builder.source_files():
            copy = package / source.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
        if PORTABLE:
            shutil.copytree(PORTABLE, package / "prebuilt")
        elif COMPILES:
            try:
                built = builder.ensure_built(to_load=False)
            except builder.MissingTool as error:
                # pip installs cmake and ninja only after this build.
                print(f"{error}. mesh will compile at first use instead.", file=sys.stderr)
                return
            (package / "prebuilt").mkdir()
            shutil.copy(built, package / "prebuilt")


class MeshDistribution(Distribution):
    def has_ext_modules(self):
        return COMPILES or bool(PORTABLE)


setup(
    cmdclass={"build_py": BuildPackage},
    distclass=MeshDistribution,
    options={"build": {"build_base": "build/package"}},
)
