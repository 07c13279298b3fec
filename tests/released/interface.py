"""Describes mesh's public names, and the objects that its calls return, by using them."""

import ast
import importlib
import inspect
import re
import sys
from typing import Generic

import torch

import mesh as mon
from mesh.actor import Actor, Endpoint, current_rank, endpoint, this_host

MODULES = ("mesh", "mesh.actor", "mesh.lightning")
# Users get these from mesh and never build them, so their constructors may change.
ONLY_RETURNED = {"Work", "ActorMesh", "Endpoint", "Future", "Point", "ProcMesh", "ValueMesh"}
PROTOCOLS = {
    *("__enter__", "__exit__", "__aenter__", "__aexit__", "__await__"),
    *("__iter__", "__next__", "__len__", "__getitem__", "__hash__"),
}
# Being an instance of one of these packages' classes matters to a user's program.
BASE_PACKAGES = {"builtins", "collections", "torch", "lightning"}


def describe_mesh(only_promised=False):
    """Maps each dotted name to its description.

    A record keeps `only_promised`: it leaves out what classes inherit from other libraries, which
    changes with their versions. Today's mesh is described in full, since it may inherit what a
    release defined itself.
    """
    for module in MODULES:
        importlib.import_module(module)
    found = {"mesh.__version__": {"kind": "attribute", "types": _types(type(mon.__version__))}}
    for path, value in _exports().items():
        if inspect.isclass(value):
            found |= describe_class(path, value, only_promised)
        else:
            found[path] = _describe_value(value)
    with this_host().spawn_procs({"gpus": 1}) as procs:
        actors = procs.spawn("sampler", Sampler)
        found |= actors.describe_world.call_one(only_promised).get(60)
        found |= _describe_objects(_actor_objects(procs, actors), only_promised)
    return dict(sorted(found.items()))


def describe_class(path, cls, only_promised=False):
    entry = {"kind": "class", "types": _types(cls, only_promised)}
    if _package(cls) == "torch":
        return {path: entry}
    if path.rpartition(".")[2] in ONLY_RETURNED:
        # Its members are described on its instances, where a property and an attribute look alike.
        generic = {f"{path}.__class_getitem__": {"kind": "protocol"}}
        return {path: entry} | (generic if issubclass(cls, Generic) else {})
    takes_anything = issubclass(cls, BaseException) and not inspect.isfunction(cls.__init__)
    entry["signature"] = "(*args)" if takes_anything else signature_of(cls)
    return {path: entry} | _members(path, cls, only_promised)


def signature_of(function, is_method=False):
    """The parameters as Python writes them, without annotations and without a method's `self`."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        # pybind11 gives a method's signature only as the first line of its docstring.
        signature = parse_signature(re.match(r"\w+(\(.*\)) ->", function.__doc__)[1])
    parameters = list(signature.parameters.values())[is_method:]
    return str(
        inspect.Signature(
            [p.replace(annotation=p.empty, default=_literal(p.default)) for p in parameters]
        )
    )


def parse_signature(text):
    scope = {}
    exec(f"from __future__ import annotations\ndef function{text}: pass", scope)
    return inspect.signature(scope["function"])


class Sampler(Actor):
    """Makes the objects that need a world, so that the caller's process never joins one."""

    @endpoint
    def describe_world(self, only_promised):
        mon.init()
        tensor, model = torch.zeros(1), mon.distribute(torch.nn.Linear(1, 1))
        objects = {
            "isend()": mon.isend(torch.ones(1), 0),
            "irecv()": mon.irecv(tensor, 0),
            "all_reduce(async_op=True)": mon.all_reduce(torch.ones(1), async_op=True),
            "P2POp()": mon.P2POp(mon.isend, tensor, 0),
            "data_loader()": mon.data_loader(range(4), 2),
            "join()": mon.join(model),
            "no_sync()": mon.no_sync(model),
            "new_group()": mon.new_group(),
            "device_mesh()": mon.device_mesh([0]),
            "empty()": mon.empty(1),
            "get_device()": mon.get_device(),
            "PeerDiedError()": mon.PeerDiedError("rank 1 died", 1),
        }
        objects["irecv().get_future()"] = objects["irecv()"].get_future()
        objects["irecv()"].wait()
        return _describe_objects({f"mesh.{n}": o for n, o in objects.items()}, only_promised)

    @endpoint
    def place(self):
        return current_rank()

    @endpoint
    def fail(self):
        raise KeyError("on purpose")


def _actor_objects(procs, actors):
    objects = {
        "this_host()": this_host(),
        "HostMesh.spawn_procs()": procs,
        "ProcMesh.spawn()": actors,
        "ProcMesh.spawn().endpoint": actors.place,
        "Endpoint.call()": actors.place.call(),
        "Endpoint.call().get()": actors.place.call().get(60),
        "Endpoint.call_one()": actors.place.call_one(),
        "Endpoint.choose()": actors.place.choose(),
        "Endpoint.stream()": actors.place.stream(),
        "current_rank()": actors.place.call_one().get(60),
    }
    try:
        actors.fail.call_one().get(60)
    except mon.ActorError as error:
        objects["ActorError()"] = error
    objects["ProcMesh.stop()"] = procs.stop()
    return {f"mesh.actor.{name}": value for name, value in objects.items()}


def _describe_objects(objects, only_promised):
    found = {}
    for path, value in objects.items():
        cls = type(value)
        found[path] = {"kind": "object", "types": _types(cls, only_promised)}
        members = _members(path, cls, only_promised)
        for name, attribute in getattr(value, "__dict__", {}).items():
            if not name.startswith("_") and not isinstance(attribute, Endpoint):
                members[f"{path}.{name}"] = {"kind": "attribute"}
        for member, entry in members.items():
            if not only_promised or _is_promised(cls, member.rpartition(".")[2]):
                found[member] = entry
    return found


def _is_promised(cls, name):
    """Whether a returned object's member is part of the interface, and not there by accident."""
    if _package(cls) == "contextlib":
        return name in ("__enter__", "__exit__")
    if _package(cls) == "torch":
        return False
    # What a private subclass adds to a public class is private too.
    public = next((base for base in cls.__mro__ if base in _exports().values()), cls)
    return public is cls or hasattr(public, name)


def _members(path, cls, only_promised):
    found = {}
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        is_foreign = _package(owner) != "mesh"
        if name in PROTOCOLS:
            if member is not None and not (only_promised and name == "__hash__" and is_foreign):
                found[f"{path}.{name}"] = {"kind": "protocol"}
        elif name.startswith("_") or (only_promised and is_foreign):
            continue
        elif callable(function := getattr(cls, name, None)):
            found[f"{path}.{name}"] = {"kind": "function"}
            if not is_foreign or inspect.isfunction(function):
                has_self = not isinstance(member, staticmethod | classmethod)
                found[f"{path}.{name}"]["signature"] = signature_of(function, has_self)
        else:
            found[f"{path}.{name}"] = {"kind": "attribute"}
    return found


def _describe_value(value):
    if callable(value):
        return {"kind": "function", "signature": signature_of(value)}
    return {"kind": "attribute", "types": _types(type(value))}


def _exports():
    # Only the loaded ones, which spares the actor the seconds that importing Lightning takes.
    modules = [sys.modules[name] for name in MODULES if name in sys.modules]
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def _types(cls, only_nearest=False):
    """What `isinstance` can be asked about, under names that outlast a move of private modules."""
    own = [path for path, value in _exports().items() if value in cls.__mro__]
    foreign = [
        base
        for base in cls.__mro__[:-1]
        if _package(base) in BASE_PACKAGES
        and not base.__name__.startswith("_")
        and base.__name__ != "generator"
    ]
    if only_nearest:
        foreign = [base for base in foreign if not any(base in b.__mro__[1:] for b in foreign)]
    return own + [f"{_package(base)}.{base.__name__}" for base in foreign]


def _package(cls):
    return cls.__module__.partition(".")[0]


def _literal(default):
    """A default that is no literal is stored as its repr, so that the signature can be parsed."""
    try:
        return ast.literal_eval(repr(default))
    except (SyntaxError, ValueError):
        return default if default is inspect.Parameter.empty else repr(default)
