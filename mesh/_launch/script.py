"""The classes and functions of the user's script, in processes that have not run that script.

A rank of spawn(), or an actor, gets them by value. multiprocessing pickles them by name, as
`__main__.Name`, and expects its child to run the script again, which a notebook or a script with no
guard does not allow. So here __main__ has a __getattr__. In the rank it finds what has arrived. In
the rank's descendants it asks a thread of the rank, which sends the definition by value.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import secrets
import select
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any

from mesh._bootstrap import sockets
from mesh._bootstrap.memory_file import create_memory_file
from mesh._runtime import by_value
from mesh._runtime.state import process

_ADDRESS_VARIABLE = "_MESH_SCRIPT_SOCKET"
_NAMESPACE_KEY = "__mesh_namespace__"
_KEPT_VERSIONS = 8


def serve(main_stub: ModuleType) -> None:
    """Makes this process the rank that its descendants ask, with `main_stub` as their __main__."""
    process.script.rank_pid = os.getpid()
    main = vars(sys.modules["__main__"])
    for name in [name for name in main if not name.startswith("__")]:
        del main[name]  # The fork server's names would hide the script's, such as `main`.
    main.update(__file__=main_stub.__file__, __getattr__=main_stub.__getattr__)
    address = os.environ[_ADDRESS_VARIABLE] = f"mesh-script-{secrets.token_hex(16)}"
    listener = process.script.listener = sockets.listen(address)
    process.script.on_arrival = _register
    threading.Thread(target=_answer_all, args=(listener,), name="mesh-script", daemon=True).start()


def look_up(name: str, caller: FrameType | None) -> Any:
    """Returns `__main__.<name>` to the code, usually pickle's caller, that runs in this frame."""
    packages = str(caller and caller.f_globals.get("__name__")).split(".")
    # Other ranks may lack the definition, so mesh's own messages must go on carrying it by value.
    # A numbered name means nothing outside this rank's descendants, as in a checkpoint.
    if packages[0] != "mesh" and ("#" not in name or "multiprocessing" in packages):
        if name not in process.script.definitions and os.getpid() != process.script.rank_pid:
            _fetch(name)
        if (found := process.script.definitions.get(name)) is not None:
            recent = process.script.recently_pickled.setdefault(
                by_value.plain_name(name), deque(maxlen=_KEPT_VERSIONS)
            )
            if found not in recent:
                recent.append(found)
            return found
    raise AttributeError(f"module '__main__' has no attribute {name!r}")


def _register(definition: Any, name: str) -> None:
    """A child remembers what a name meant, so a later definition of it becomes `name#2`."""
    if (
        os.getpid() != process.script.rank_pid
        or process.script.definitions.get(definition.__qualname__) is definition
    ):
        return
    with process.script.lock:
        process.script.versions[name] += 1
        definition.__qualname__ = (
            name
            if process.script.versions[name] == 1
            else f"{name}#{process.script.versions[name]}"
        )
        process.script.definitions[definition.__qualname__] = definition


def _fetch(name: str) -> None:
    """The request and the reply go through a nameless file, since either can be large."""
    address = os.environ.get(_ADDRESS_VARIABLE)
    # The lock comes first, since the rank answers one connection at a time.
    with process.script.lock:
        if (
            name in process.script.definitions
            or not address
            or (rank := sockets.connect(address)) is None
        ):
            return
        with rank, open(create_memory_file("mesh-script"), "w+b") as file:
            held = dict(process.script.definitions)
            pickle.dump((name, set(held)), file)
            file.flush()
            socket.send_fds(rank, [b"?"], [file.fileno()], socket.MSG_NOSIGNAL)
            if rank.recv(1):
                file.seek(0)
                if isinstance(reply := pickle.load(file), pickle.PicklingError):
                    raise reply


def _answer_all(listener: socket.socket) -> None:
    events = select.poll()
    events.register(listener, select.POLLIN)
    # Any other event means that the user's code has closed the descriptor.
    while events.poll()[0][1] == select.POLLIN:
        with suppress(OSError, EOFError):  # The child may have ended.
            if child := sockets.accept(listener):
                _answer(child)


def _answer(child: socket.socket) -> None:
    with child:
        child.settimeout(None)
        for descriptor in socket.recv_fds(child, 1, 1)[1]:
            with open(descriptor, "r+b") as file:
                file.seek(0)
                name, held = pickle.load(file)
                file.seek(0)
                file.write(_pickle_for_child(name, held))
            child.send(b"!", socket.MSG_NOSIGNAL)


def _pickle_for_child(name: str, held: set[str]) -> bytes:
    stream = io.BytesIO()
    try:
        _ChildPickler(stream, held).dump(process.script.definitions.get(name))
    except Exception as error:
        text = f"{name}, or a global that it uses, cannot be sent to a child process: {error!r}"
        return pickle.dumps(pickle.PicklingError(text))
    return stream.getvalue()


class _ChildPickler(by_value.Pickler):
    """Sends only what the child lacks, and keeps the globals that the child has changed.

    A Pool's initializer, for example, sets globals that the functions sent later must see.
    """

    def __init__(self, stream: io.BytesIO, held: set[str]) -> None:
        super().__init__(stream)
        self._held = held

    def reduce_definition(self, definition: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        name = definition.__qualname__
        is_registered = process.script.definitions.get(name) is definition
        if is_registered and name in self._held:
            return _held_definition, (name,)
        build, arguments, *state, set_state = reduced
        if isinstance(definition, FunctionType):
            # Functions that share their globals here must share them in the child too.
            code, initial, *others = arguments
            key = definition.__globals__.setdefault(_NAMESPACE_KEY, secrets.token_hex(8))
            build, arguments = _build_function, (build, code, key, initial, others)
        finish = functools.partial(_finish_definition, set_state, name if is_registered else None)
        return build, arguments, *state, finish


def _held_definition(name: str) -> Any:
    return process.script.definitions[name]


def _build_function(
    build: Callable[..., Any], code: Any, key: str, initial: dict[str, Any], others: list[Any]
) -> Any:
    return build(code, process.script.namespaces.setdefault(key, initial), *others)


def _finish_definition(
    set_state: Callable[[Any, Any], Any], name: str | None, definition: Any, state: Any
) -> None:
    namespace = definition.__globals__ if isinstance(definition, FunctionType) else {}
    own_values = dict(namespace)
    set_state(definition, state)
    namespace.update(own_values)
    if name is not None:
        definition.__qualname__ = name
        process.script.definitions[name] = definition
        process.script.fetched.append(definition)
