"""One child process that cannot outlive the process that started it."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import Protocol

from mesh._launch.signals import signal_rank

_private: set[int] = set()


def keep_from_forks(file: int) -> int:
    """A forked child, such as a DataLoader worker, will not keep this descriptor open."""
    _private.add(file)
    return file


def close_private(file: int) -> None:
    if file in _private:
        _private.remove(file)
        os.close(file)


def _close_private_in_child() -> None:
    for file in list(_private):
        close_private(file)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private_in_child)


def make_leash() -> tuple[int, int]:
    """A collar and its leash. When the leash closes, the kernel kills whoever wears the collar.

    Unlike PR_SET_PDEATHSIG, that reaches the child's children too, and does not depend on which of
    our threads started it.
    """
    collar, leash = os.pipe()
    fcntl.fcntl(collar, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(collar, fcntl.F_SETFL, os.O_ASYNC)
    return collar, leash


def wear(collar: int) -> None:
    """For the leader of a process group."""
    fcntl.fcntl(collar, fcntl.F_SETOWN, -os.getpid())


def peek_status(pid: int) -> int | None:
    """The exit code, or minus the signal. Does not reap, so that the pid stays ours."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


class Child(Protocol):
    """A process that leads a process group of its own, and cannot outlive this one."""

    @property
    def outputs(self) -> Sequence[int]:
        """The pipes of its standard output and error."""

    def poll(self) -> int | None:
        """Its exit code, or minus the signal, once it has ended."""

    def signal(self, number: int) -> list[int]:
        """Returns the processes that handle the signal although it ends this one."""

    def close(self) -> None:
        """Kills what is left of the group."""


class Process:
    """A child that runs a command."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        inherit_stdin: bool = False,
        pass_fds: Sequence[int] = (),
        output: int = subprocess.PIPE,
    ) -> None:
        collar, self._leash = make_leash()
        try:
            self._popen = subprocess.Popen(
                command,
                env=env,
                stdin=None if inherit_stdin else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                bufsize=0,
                pass_fds=(collar, *pass_fds),
                start_new_session=True,
                # In the child, which holds the leash too until exec, so that there is no gap.
                preexec_fn=lambda: wear(collar),
            )
        except BaseException:
            os.close(self._leash)
            raise
        finally:
            os.close(collar)
        keep_from_forks(self._leash)
        self._pipes = [pipe for pipe in (self._popen.stdout, self._popen.stderr) if pipe]
        self.outputs = [pipe.fileno() for pipe in self._pipes]
        self.pid = self._popen.pid

    def poll(self) -> int | None:
        return peek_status(self.pid) if self._popen.returncode is None else self._popen.returncode

    def signal(self, number: int) -> list[int]:
        return signal_rank(self.pid, number) if self._popen.returncode is None else []

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self._popen.wait()
        for pipe in self._pipes:
            pipe.close()
        close_private(self._leash)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {name_signal(-status)}{hint}"


def name_signal(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
