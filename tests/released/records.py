"""Where the records of the releases are kept."""

import json
from pathlib import Path

import pytest

import mesh

FOLDER = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in FOLDER.glob("*/interface.json"))
# The checkout that `import mesh` finds. While a release is recorded, it may be another than this.
CHECKOUT = Path(mesh.__file__).parents[1]
TRAINING_BENCHMARK = CHECKOUT / "benchmarks" / "training_step.py"

each_release = pytest.mark.parametrize("release", RELEASES)


def stored(release, name):
    return json.loads((FOLDER / release / f"{name}.json").read_text())
