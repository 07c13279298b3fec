"""Child processes that cannot outlive the process that started them."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from mesh._launch.signals import signal_rank
from mesh._runtime.state import process


def keep_from_forks(file: int) -> int:
    """Has the descriptor closed in each forked child, such as a DataLoader worker."""
    process.private_descriptors.add(file)
    return file


def close_private(file: int) -> None:
    """Closes a descriptor that was given to keep_from_forks(), unless a fork has closed it."""
    if file in process.private_descriptors:
        process.private_descriptors.remove(file)
        os.close(file)


def make_parent_death_pipe() -> tuple[int, int]:
    """Returns the child's end and the parent's end of a pipe that is never written to.

    When the parent's end closes, as it does when the parent dies, the kernel sends SIGKILL to the
    process group that has armed the child's end. Unlike PR_SET_PDEATHSIG, that reaches the child's
    children too, and does not depend on which of the parent's threads started it.
    """
    child_end, parent_end = os.pipe()
    fcntl.fcntl(child_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(child_end, fcntl.F_SETFL, os.O_ASYNC)
    return child_end, parent_end


def arm_parent_death_pipe(child_end: int) -> None:
    """Directs the pipe's SIGKILL at the process group that the calling process leads."""
    fcntl.fcntl(child_end, fcntl.F_SETOWN, -os.getpid())


def peek_status(pid: int) -> int | None:
    """Returns the exit code, or minus the signal. It does not reap, so the pid is not reused."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


class Child(Protocol):
    """A process that leads a process group of its own, and cannot outlive this one."""

    @property
    def pid(self) -> int | None:
        """This is None until the process exists."""

    @property
    def outputs(self) -> Sequence[int]:
        """These are the pipes of its standard output and error."""

    def poll(self) -> int | None:
        """Returns its exit code, or minus the signal, once it has ended."""

    def signal(self, number: int) -> list[int]:
        """Sends the signal, and returns the processes that handle it although it ends this one."""

    def close(self) -> None:
        """Kills what is left of the group."""


class Starter(Protocol):
    """A way to start the supervisor's children, and to learn of their exits without polling."""

    @property
    def is_open(self) -> bool:
        """This is false once no more children can be started."""

    def start(self, rank: int, env: Mapping[str, str], files: Sequence[int]) -> Child:
        """Starts a child that gets these descriptors. The caller still closes its own."""

    def event_files(self) -> Sequence[int]:
        """An exit makes one of these descriptors readable, or else runs a signal handler."""

    def read_events(self) -> None:
        """Brings each child's `pid` and poll() up to date, and does not block."""

    def close(self) -> None:
        """The supervisor calls this after it has closed every child."""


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
        child_end, self._death_pipe = make_parent_death_pipe()
        try:
            self._popen = subprocess.Popen(
                command,
                env=env,
                stdin=None if inherit_stdin else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                bufsize=0,
                pass_fds=(child_end, *pass_fds),
                start_new_session=True,
                # The child holds the parent's end too until exec, so it cannot miss our death.
                preexec_fn=lambda: arm_parent_death_pipe(child_end),
            )
        except BaseException:
            os.close(self._death_pipe)
            raise
        finally:
            os.close(child_end)
        keep_from_forks(self._death_pipe)
        self._pipes = [pipe for pipe in (self._popen.stdout, self._popen.stderr) if pipe]
        self.outputs = [pipe.fileno() for pipe in self._pipes]
        self.pid = self._popen.pid

    def poll(self) -> int | None:
        return peek_status(self.pid) if self._popen.returncode is None else self._popen.returncode

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)

    def signal(self, number: int) -> list[int]:
        return signal_rank(self.pid, number) if self._popen.returncode is None else []

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self._popen.wait()
        for pipe in self._pipes:
            pipe.close()
        close_private(self._death_pipe)


class CommandStarter:
    """Runs a command for each rank. It handles SIGCHLD, so only the main thread can use it."""

    is_open = True

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        # The handler has nothing to do, since any handled signal wakes the supervisor.
        self._replaced_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._replaced_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def start(self, rank: int, env: Mapping[str, str], files: Sequence[int]) -> Process:
        return Process(self._command, env, inherit_stdin=rank == 0, pass_fds=files)

    def event_files(self) -> Sequence[int]:
        return ()

    def read_events(self) -> None:
        """There are none to read, since Process.poll() asks the kernel."""

    def close(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._replaced_mask)
        signal.signal(signal.SIGCHLD, self._replaced_handler or signal.SIG_DFL)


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
