"""The source keeps its shape: no import cycle, C++ layers that depend one way, small folders."""

import ast
import graphlib
import importlib.util
import os
import re
from pathlib import Path

import pytest
from support.system import ROOT

# A layer may include only itself and the layers that come before it here.
LAYERS = [
    "base",
    "kernels",
    "memory",
    "transport",
    "diagnostics",
    "p2p",
    "runtime",
    "device",
    "rdma",
    "weights",
    "collective",
    "torch",
    "python",
]
TORCH_LAYERS = ("torch", "python")
TORCH_HEADER = re.compile(r"(torch|ATen|c10|pybind11)/|(.*/)?Python\.h$")
MOST_FILES = 30
CSRC = ROOT / "csrc"


def imported_names(node, package, modules):
    """Yields what the code imports when it runs, also inside functions."""
    children = ast.iter_child_nodes(node)
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            children = node.orelse
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                # Taking a submodule from a package uses nothing of the package's __init__.
                yield name if (name := f"{source}.{alias.name}") in modules else source
        case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(value=name)]):
            yield name
    for child in children:
        yield from imported_names(child, package, modules)


def import_cycles(package):
    paths = [path.relative_to(package.parent) for path in sorted(package.rglob("*.py"))]
    modules = {".".join(p.with_suffix("").parts).removesuffix(".__init__"): p for p in paths}
    graph = {}
    for name, path in modules.items():
        tree = ast.parse((package.parent / path).read_text())
        imported = imported_names(tree, ".".join(path.parent.parts), modules)
        graph[name] = sorted(modules.keys() & imported)
    cycles = []
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return cycles
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            cycles.append(" -> ".join(cycle))
            graph[cycle[0]].remove(cycle[1])  # The next round then finds another cycle.


def includes():
    """Yields each C++ file with a header that it includes, and that header's path if it is ours."""
    for path in sorted(CSRC.rglob("*")):
        if path.suffix in (".h", ".cpp", ".cu"):
            for header in re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', path.read_text(), re.M):
                found = [p.resolve() for p in (path.parent / header, CSRC / header) if p.is_file()]
                own = found[0].relative_to(CSRC) if found else None
                yield path.relative_to(CSRC), header, own


def test_no_modules_import_each_other():
    cycles = import_cycles(ROOT / "mesh")
    assert not cycles, "\n".join(cycles)


@pytest.mark.parametrize(
    ("source", "is_cycle"),
    [
        ("import p.a", True),
        ("from .a import name", True),
        ("from p import name", True),
        ("def f():\n from p import a", True),
        ("importlib.import_module('p.a')", True),
        ("if TYPE_CHECKING:\n pass\nelse:\n import p.a", True),
        ("if typing.TYPE_CHECKING:\n import p.a", False),
        ("from p import c", False),
    ],
)
def test_which_imports_make_a_cycle(tmp_path, source, is_cycle):
    (package := tmp_path / "p").mkdir()
    for name, text in {"__init__": "import p.a", "a": "import p.b", "b": source, "c": ""}.items():
        (package / f"{name}.py").write_text(text)
    assert bool(import_cycles(package)) == is_cycle


def test_every_cpp_file_is_in_a_layer():
    files = [path.relative_to(CSRC) for path in CSRC.rglob("*") if path.is_file()]
    assert [str(path) for path in files if path.parts[0] not in LAYERS] == []


def test_cpp_layers_include_only_lower_ones():
    upward = [
        f"{path} includes {own}"
        for path, _, own in includes()
        if own and LAYERS.index(own.parts[0]) > LAYERS.index(path.parts[0])
    ]
    assert not upward, "\n".join(upward)


def test_the_engine_includes_neither_torch_nor_python():
    found = [
        f"{path} includes {header}"
        for path, header, _ in includes()
        if TORCH_HEADER.match(header) and path.parts[0] not in TORCH_LAYERS
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("top", ["csrc", "mesh", "tests"])
def test_no_folder_has_too_many_files(top):
    crowded = {
        folder: len(files)
        for folder, _, files in os.walk(ROOT / top)
        if len(files) > MOST_FILES and Path(folder).name != "__pycache__"
    }
    assert crowded == {}


def test_nothing_needs_what_the_pythons_of_conda_lack():
    for path in (ROOT / "mesh").rglob("*.py"):
        assert not re.search(r"\bos\.(memfd_create|pidfd_open)\(", path.read_text()), path
