"""The program that a job runs on each host: it meets the script, and then serves it in host.py.

Its arguments are the script's address and port, and this host's number. One that begins with `$`
names the variable in which the scheduler gives it.
"""

from __future__ import annotations

import importlib
import os
import socket
import sys
import time

from mesh._bootstrap import network, secret
from mesh._errors import MeshError
from mesh._job.protocol import Exchange, list_terms
from mesh._launch.link import Link, LinkEnded, Message

# The script listens before any host is started, so one that does not answer has gone.
_DIAL_SECONDS = 30.0


def main() -> None:
    address, port, number = (os.environ[a[1:]] if a[:1] == "$" else a for a in sys.argv[1:])
    exchange = Exchange(secret.read())
    try:
        link, accept = _meet(exchange, network.with_scope(address), int(port), int(number))
        # The hosts of a job count as different ones, even where they share a machine.
        os.environ["MESH_HOST_ID"] = accept["host"]
        importlib.import_module("mesh._job.host").serve(exchange, link, accept)
    except MeshError as error:
        print(f"{socket.gethostname()} cannot serve the job: {error}", file=sys.__stderr__)
        os._exit(1)
    os._exit(0)  # The parent-death pipes end what is left.


def _meet(exchange: Exchange, address: str, port: int, number: int) -> tuple[Link, Message]:
    hello = {"number": number, "name": socket.gethostname(), "terms": list_terms()}
    exchange.links.dial(address, port, hello)
    deadline = time.monotonic() + _DIAL_SECONDS
    while (event := exchange.links.next_event(1)) is None:
        if time.monotonic() > deadline:
            raise MeshError(
                f"it cannot reach the script at {address} port {port} "
                f"({exchange.links.dial_error}). If the script's host has another address, set "
                "MESH_ADDRESS for the script"
            )
    link, answer = event
    if isinstance(answer, LinkEnded):
        raise MeshError(f"it has lost the script: {answer.reason}")
    if answer["type"] == "refusal":
        raise MeshError(answer["reason"])
    return link, answer


if __name__ == "__main__":
    main()
