"""What the server of the rank processes imports once, for all of them."""

import importlib

for name in (
    "hypothesis",
    "pytest",
    "torch._dynamo",
    "mesh._elastic.run",
    "mesh._runtime.session",
    "mesh._train.sync",
    "support.ranks",
):
    importlib.import_module(name)
