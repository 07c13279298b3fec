"""One child process that cannot outlive the process that started it."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

_leashes: set[int] = set()


def _drop_leashes_in_child() -> None:
    for leash in _leashes:
        os.close(leash)
    _leashes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_leashes_in_child)


class Process:
    """Leads a process group of its own, which the kernel kills when our end of a pipe closes.

    Unlike PR_SET_PDEATHSIG, that reaches the child's children too, and does not depend on which of
    our threads started it.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        inherit_stdin: bool,
        pass_fds: Sequence[int] = (),
    ) -> None:
        collar, self._leash = os.pipe()
        try:
            fcntl.fcntl(collar, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(collar, fcntl.F_SETFL, os.O_ASYNC)
            self._popen = subprocess.Popen(
                command,
                env=env,
                stdin=None if inherit_stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                pass_fds=(collar, *pass_fds),
                start_new_session=True,
                # In the child, which holds the leash too until exec, so that there is no gap.
                preexec_fn=lambda: fcntl.fcntl(collar, fcntl.F_SETOWN, -os.getpid()),
            )
        except BaseException:
            os.close(self._leash)
            raise
        finally:
            os.close(collar)
        _leashes.add(self._leash)
        assert self._popen.stdout is not None and self._popen.stderr is not None
        self.stdout, self.stderr = self._popen.stdout, self._popen.stderr
        self.pid = self._popen.pid

    def poll(self) -> int | None:
        """The exit code, or minus the signal. Does not reap, so that the pid stays ours."""
        if self._popen.returncode is not None:
            return self._popen.returncode
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def signal(self, number: int) -> None:
        if self._popen.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def close(self) -> None:
        """Kills what is left of the group."""
        self.signal(signal.SIGKILL)
        self._popen.wait()
        self.stdout.close()
        self.stderr.close()
        if self._leash in _leashes:
            _leashes.remove(self._leash)
            os.close(self._leash)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"
