"""Records the mesh that Python imports as a release, in a new folder beside this file.

Run in tests/ with: python -m released.record NAME
"""

import argparse
import json

from released import commands, interface, loaders, outputs, settings
from released.records import CHECKOUT, FOLDER


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release's version or commit")
    folder = FOLDER / parser.parse_args().name
    if folder.exists():
        parser.error(f"{folder} exists, and what a release did never changes")
    print(f"recording the mesh in {CHECKOUT}")
    records = {
        "interface": interface.describe_mesh(only_promised=True),
        "commands": commands.describe_commands(),
        "command_lines": commands.accepted(commands.EXAMPLES),
        "settings": settings.documented_defaults(),
        "rank_variables": settings.rank_variables(),
        "loaders": loaders.record(),
        "bench": outputs.bench(),
        "status": outputs.status(),
        "training_step": outputs.training_step(),
    }
    folder.mkdir()
    for name, record in records.items():
        (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
