"""Finds the documented settings, and the variables that `mesh run` gives its ranks."""

import json
import os
import re
import sysconfig
import tempfile
from pathlib import Path

from support.system import run

from released.records import CHECKOUT

# These differ from run to run or from machine to machine, so only their form is kept.
_VARYING = {"MASTER_PORT": r"\d+", "OMP_NUM_THREADS": r"\d+", "TORCHELASTIC_RUN_ID": r".+"}
_NEEDED = ("PATH", "HOME", "PYTHONPATH", "LD_LIBRARY_PATH", "MESH_CACHE_DIR", "XDG_CACHE_HOME")


def documented_defaults():
    """Maps each variable in the tables of docs/settings.md to its default, if that is a value."""
    page = (CHECKOUT / "docs" / "settings.md").read_text()
    rows = re.findall(r"^\| `([A-Z_]+)` \|(?: `([^`|]*)` \|)?", page, re.MULTILINE)
    return {name: default or None for name, default in rows}


def rank_variables():
    """For each of two ranks, the variables that the installed `mesh` command sets."""
    given = {name: os.environ[name] for name in _NEEDED if name in os.environ}
    given["LC_ALL"] = "C.UTF-8"  # Without a locale, Python sets a variable of its own.
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder) / "show.py"
        script.write_text("import json, os; print(json.dumps(dict(os.environ)))")
        command = [Path(sysconfig.get_path("scripts")) / "mesh", "run", "-n", 2, script]
        output = run("env", "-i", *map("=".join, given.items()), *command).stdout
    return [
        {
            name: _form(name, value)
            for name, value in sorted(variables.items())
            # The launcher's own MESH_ variables are not documented.
            if name not in given and not name.startswith("MESH_")
        }
        for variables in sorted(map(json.loads, output.splitlines()), key=lambda v: v["RANK"])
    ]


def _form(name, value):
    pattern = _VARYING.get(name)
    return f"matches {pattern}" if pattern and re.fullmatch(pattern, value) else value
