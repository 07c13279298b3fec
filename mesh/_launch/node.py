"""Runs one node's ranks for `mesh run`, and ends the job together with the other nodes.

Each launcher applies job.py's rules to the exits of all ranks. It passes on only what was news to
it, so a link carries a few messages however large the job is. Node 0 relays them, and once all
nodes have finished it says which failure came first. A job on one host is a node without links.
"""

from __future__ import annotations

import dataclasses
import os
import signal
import time
from collections import deque
from dataclasses import dataclass

from mesh._launch.job import Job, Role, role_of
from mesh._launch.link import Link, LinkEnded, Links, Message
from mesh._launch.meeting import Meeting, refuse_latecomer
from mesh._launch.process import describe_exit, name_signal
from mesh._launch.supervisor import CLEANUP_SECONDS, Exit, Supervisor

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# A scheduler signals all launchers. Copies that reach different ones this close together are one.
_SAME_SIGNAL_SECONDS = 2.0
# Once all ranks should have been killed, the other launchers have this long to say so.
_FAREWELL_SECONDS = 10.0
_LONGEST_REPORT = 16_000


@dataclass(frozen=True)
class Report:
    """How a job failed: what each launcher prints, and its exit code."""

    text: str
    code: int = 1


class Node:
    def __init__(
        self, supervisor: Supervisor, links: Links, meeting: Meeting, keep_going: bool
    ) -> None:
        self._supervisor = supervisor
        self._links = links
        self._place = meeting.place
        self._name = meeting.name
        self._peers = dict(meeting.peers)
        self._job: Job[Report] = Job(supervisor, keep_going)
        self._awaited = set(self._peers)  # Node 0 awaits all others, and they await node 0.
        self._last_signals: dict[int, tuple[str, float]] = {}  # Each has its node and its time.
        self._unsent: deque[Message] = deque()  # A signal handler must not write to a link.
        self._outcome: Message | None = None

    def run(self) -> Report | None:
        """Returns when the job has ended on all nodes. Only the main thread can call this."""
        self._handle_signals()
        has_finished = False
        while True:
            self._exchange()
            self._job.stop_if_due()
            if self._supervisor.is_running:
                timeout = self._job.seconds_until_stop()
            elif not has_finished:
                has_finished, timeout = True, 0
                if self._place.node != 0:
                    self._send({"type": "finished"})
            elif not self._awaited or (left := self._seconds_for_farewell()) <= 0:
                return self._conclude()
            else:
                timeout = min(left, self._job.seconds_until_stop())
            for ended in self._supervisor.wait(timeout, [self._links.fileno()]):
                role = role_of(ended, _follows_another)
                self._note_exit(ended.rank, role, self._describe(ended))

    def _seconds_for_farewell(self) -> float:
        return self._supervisor.kill_time + _FAREWELL_SECONDS - time.monotonic()

    def _conclude(self) -> Report | None:
        if self._outcome is not None:
            return self._outcome["report"] and Report(**self._outcome["report"])
        report = self._job.failure
        if report is None and self._awaited:
            silent = ", ".join(sorted(self._peers[link] for link in self._awaited))
            report = Report(f"the job was told to stop, but {silent} did not confirm its end")
        if self._place.node == 0:
            # A launcher that has exited may be started again at once, for the next job.
            self._links.stop_listening()
            self._send({"type": "outcome", "report": report and dataclasses.asdict(report)})
        return report

    def _send(self, message: Message, but: Link | None = None) -> None:
        for link in self._peers:
            if link is not but:
                link.send(message)

    def _exchange(self) -> None:
        while self._unsent:
            self._send(self._unsent.popleft())
        while event := self._links.next_event():
            link, message = event
            if isinstance(message, LinkEnded):
                self._lose(link, message.reason)
            elif link not in self._peers:
                refuse_latecomer(self._links, link, message, self._place.nnodes)
            elif message["type"] == "exit":
                report = Report(**message["report"])
                self._note_exit(message["rank"], Role(message["role"]), report, link)
            elif message["type"] == "signal":
                if self._deliver(message["number"], message["node"], message["is_repeated"]):
                    self._send(message, but=link)
            else:
                self._awaited.discard(link)
                if message["type"] == "outcome":
                    self._outcome = message

    def _lose(self, link: Link, reason: str) -> None:
        name = self._peers.pop(link, None)
        if link in self._awaited:
            self._awaited.remove(link)
            text = (
                f"{self._name} lost {name} ({reason}): that launcher was killed, its host is "
                "down, or the network is cut"
            )
            self._note_exit(None, Role.CAUSE, Report(text))

    def _note_exit(
        self, rank: int | None, role: Role, report: Report, source: Link | None = None
    ) -> None:
        if rank is not None:
            self._supervisor.mark_ended(rank)
        if self._job.note(role, report):
            message = {"rank": rank, "role": role.value, "report": dataclasses.asdict(report)}
            self._send({"type": "exit", **message}, but=source)

    def _handle_signals(self) -> None:
        received = set()

        def forward(number: int, _: object) -> None:
            is_repeated = number in received and number in _ENDING_SIGNALS
            received.add(number)
            if self._deliver(number, self._name, is_repeated):
                fields = {"number": number, "node": self._name, "is_repeated": is_repeated}
                self._unsent.append({"type": "signal", **fields})

        def suspend(*_: object) -> None:
            self._supervisor.signal(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)

        for number in _ENDING_SIGNALS:
            # An ignored signal stays so, as under nohup.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, forward)
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, forward)
        signal.signal(signal.SIGCONT, lambda number, _: self._supervisor.signal(number))
        signal.signal(signal.SIGTSTP, suspend)

    def _deliver(self, number: int, node: str, is_repeated: bool) -> bool:
        """Signals the ranks and returns True, unless another node has had them signalled."""
        is_ending, now = number in _ENDING_SIGNALS, time.monotonic()
        if number in self._last_signals and not is_repeated:
            last_node, last_time = self._last_signals[number]
            if is_ending or (last_node != node and now - last_time < _SAME_SIGNAL_SECONDS):
                return False
        self._last_signals[number] = (node, now)
        if is_ending:
            self._supervisor.stop(number, patience=0 if is_repeated else CLEANUP_SECONDS)
        else:
            self._supervisor.signal(number)
        return True

    def _describe(self, ended: Exit) -> Report:
        code = ended.status if ended.status >= 0 else 128 - ended.status
        has_others = self._place.nnodes > 1
        if ended.by_supervisor and -ended.status == signal.SIGKILL:
            who = f"{self._name} " * has_others
            text = "was told to stop, and has killed the ranks that were still running"
            return Report(who + text, code)
        if ended.by_supervisor:
            who = f"{self._last_signals.get(-ended.status, (self._name,))[0]} " * has_others
            text = f"received {name_signal(-ended.status)} and forwarded it, which ended the job"
            return Report(who + text, code)
        where = f", on {self._name}" * has_others
        text = f"rank {ended.rank} failed first{where}: it {describe_exit(ended.status)}"
        lines = _last_traceback(ended) or ended.stderr[-5:]
        if ended.status != 0 and any(map(str.strip, lines)):
            output = "\n".join(f"  {line.rstrip()}" for line in lines)[-_LONGEST_REPORT:]
            text += f". Its last output:\n{output.encode(errors='replace').decode()}"
        return Report(text, code)


def _last_traceback(failure: Exit) -> list[str]:
    starts = [
        i for i, line in enumerate(failure.stderr) if "Traceback (most recent call last)" in line
    ]
    # A rank that was killed, or that chose its exit code, may have survived an earlier traceback.
    return failure.stderr[starts[-1] :] if starts and failure.status == 1 else []


def _follows_another(failure: Exit) -> bool:
    return any("mesh.PeerDiedError: " in line for line in _last_traceback(failure))
