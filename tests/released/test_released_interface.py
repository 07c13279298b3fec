"""Programs that were written against a release's names, signatures and flags still work."""

import pytest

from released import commands, compare, interface
from released.records import RELEASES, each_release, stored


@pytest.fixture(scope="module")
def today():
    return interface.describe_mesh()


def test_the_first_release_is_among_those_checked():
    assert "c373722" in RELEASES


@each_release
def test_names_signatures_and_returned_objects(release, today):
    breaks = compare.interface_breaks(stored(release, "interface"), today)
    assert not breaks, "\n".join(breaks)


def test_the_submodules_need_no_import_of_their_own(ranks):
    def body(rank):
        import mesh

        return mesh.actor.__name__, mesh.lightning.__name__

    assert ranks(1, init=False).run(body) == [("mesh.actor", "mesh.lightning")]


@each_release
def test_commands_and_flags(release):
    breaks = compare.command_breaks(stored(release, "commands"), commands.describe_commands())
    assert not breaks, "\n".join(breaks)


@each_release
def test_command_lines_still_parse(release):
    lines = stored(release, "command_lines")
    assert commands.accepted(lines) == lines
