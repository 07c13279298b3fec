"""The comparison with a release allows growth, and catches each kind of break."""

import argparse

import pytest

from released import commands, compare, interface


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", None),
        ("(a, b)", "(a, b=1, *args, **kwargs)", None),
        ("(a, *, b=1, c=2)", "(a, c=2, *, b=1)", None),
        ("(a, /)", "(renamed)", None),
        ("(*args, **kwargs)", "(*values, extra=None, **options)", None),
        ("(a, b=1)", "(a)", "b is gone"),
        ("(a, b=1)", "(a, renamed=1)", "b is gone"),
        ("(a, b)", "(b, a)", "a is no longer at position 0"),
        ("(a, b=1)", "(a, c=2, b=1)", "b is no longer at position 1"),
        ("(a, b=1)", "(a, *, b=1)", "b is no longer at position 1"),
        ("(a)", "(a, /)", "a can no longer be passed by name"),
        ("(a)", "(a, b)", "b is new and required"),
        ("(a)", "(a, *, b)", "b is new and required"),
        ("(a=0)", "(a=False)", "a=0 became a=False"),
        ("(a=0)", "(a)", "a=0 became a"),
        ("(a, **options)", "(a)", "**options is gone"),
        ("(a, *args)", "(a, b=1, *args)", "b takes what went to *args"),
        ("(a, /, **kwargs)", "(a, **kwargs)", "a takes a keyword that was passed on"),
    ],
)
def test_signatures(old, new, expected):
    assert compare.signature_breaks(old, new)[:1] == ([expected] if expected else [])


def test_classes():
    def describe(base, only_promised=False, **members):
        cls = type("Thing", (base,), {"__module__": "mesh._anywhere", **members})
        return interface.describe_class("Thing", cls, only_promised)

    members = {"get": lambda self, timeout=None: 0, "size": property(len), "__len__": len}
    old = describe(RuntimeError, only_promised=True, _private=1, **members)
    grown = describe(NotImplementedError, **members | {"size": 3, "new": lambda self: 0})
    assert compare.interface_breaks(old, grown) == []
    broken = describe(ValueError, get=lambda self, timeout=5: 0, size=lambda self: 3)
    assert compare.interface_breaks(old, broken) == [
        "Thing is no longer a builtins.RuntimeError",
        "Thing.__len__ is gone",
        "Thing.get: timeout=None became timeout=5",
        "Thing.size changed from attribute to function",
    ]


MODE = {"choices": ["a", "b"], "default": "a"}


@pytest.mark.parametrize(
    ("command", "flags", "expected"),
    [
        ("go", {"--mode": MODE | {"choices": ["c", "b", "a"], "dest": "other"}, "--new": {}}, None),
        ("start", {"--mode": MODE}, "tool go is gone"),
        ("go", {"--style": MODE}, "tool go --mode is gone"),
        ("go", {"--mode": MODE, "--new": {"required": True}}, "--new is now required"),
        ("go", {"--mode": MODE, "file": {}}, "argument 1 is now required"),
        ("go", {"--mode": MODE | {"choices": ["a"]}}, "is now limited to ['a']"),
        ("go", {"--mode": MODE | {"default": "b"}}, "default from a to b"),
        ("go", {"--mode": MODE | {"nargs": 2}}, "arity from 1 to 2"),
    ],
)
def test_commands(command, flags, expected):
    def describe(command, flags):
        parser = argparse.ArgumentParser()
        subparser = parser.add_subparsers().add_parser(command)
        for flag, options in flags.items():
            subparser.add_argument(flag, **options)
        return commands.describe_parser("tool", parser)

    breaks = compare.command_breaks(describe("go", {"--mode": MODE}), describe(command, flags))
    assert [line.endswith(expected) for line in breaks] == ([True] if expected else [])


ROW = {"rank": 0, "seconds": 0.5, "for": [1]}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rows": [ROW | {"new": 1, "seconds": 2}, ROW | {"for": []}], "more": {}}, None),
        ({"format_version": 2}, "format_version changed from 1 to 2"),
        ({"rows": [ROW, {"rank": 1, "for": []}]}, ".rows[].seconds is gone"),
        ({"rows": [ROW | {"rank": 0.0}]}, ".rows[].rank changed its type to float"),
        ({"rows": [ROW | {"seconds": None}]}, ".rows[].seconds changed its type to NoneType"),
        ({"rows": [ROW | {"for": ["1"]}]}, ".rows[].for[] changed its type to str"),
        ({"rows": {"0": ROW}}, ".rows changed its type to dict"),
        ({"rows": []}, ".rows[] is gone"),
    ],
)
def test_json(changes, expected):
    old = {"format_version": 1, "rows": [ROW | {"for": []}, ROW]}
    assert compare.json_breaks(old, old | changes) == ([expected] if expected else [])


def test_values():
    old = {"RANK": "0", "even": True}
    assert compare.value_breaks(old, old | {"NEW": "1"}) == []
    assert compare.value_breaks(old, {"even": 1}) == ["RANK is gone", "even changed from True to 1"]
