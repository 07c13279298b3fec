"""`mesh run` in processes that fork from the ranks' server, and so need not import torch."""

import multiprocessing
import os
import socket
import sys

from support.namespaces import enter_network
from support.system import eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _main(arguments, env, network, paths, patches):
    from unittest import mock

    from mesh._cli import main

    os.environ.clear()
    os.environ.update(env)
    if network:
        enter_network(network)
    for standard, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), standard)
    for name, value in patches.items():
        mock.patch(name, value).start()
    sys.argv = ["mesh", "run", *arguments]
    sys.exit(main())


class Launcher:
    def __init__(self, stem, arguments, env=None, network=None, patches=None):
        """Its output goes to files named after `stem`. `patches` replaces values in mesh."""
        self._paths = [stem.with_suffix(".out"), stem.with_suffix(".err")]
        for path in self._paths:
            path.touch()
        env = {**os.environ, **(env or {})}
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_main, args=(list(map(str, arguments)), env, network, self._paths, patches or {})
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return self._paths[0].read_text()

    @property
    def stderr(self):
        return self._paths[1].read_text()

    @property
    def report(self):
        """What the launcher itself printed last."""
        return self.stderr.rpartition("\nmesh run: ")[2].strip()

    def await_output(self, text, count=1):
        eventually(lambda: self.stdout.count(text) >= count or not self._process.is_alive(), 90)
        assert self.stdout.count(text) >= count, self.stderr

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=90):
        self._process.join(timeout)
        assert self._process.exitcode is not None, f"it hangs:\n{self.stdout}\n{self.stderr}"
        return self._process.exitcode

    def close(self):
        self._process.kill()
        self._process.join()
