"""Runs one node's ranks for `mesh run`, and ends the job together with the other nodes.

Each launcher applies job.py's rules to the exits of all ranks. It passes on only what was news to
it, so a link carries a few messages however large the job is. The links form a tree: node 0 is the
parent of the nodes that started with it, and a latecomer's is the node that took it in. Once all
have finished, the root says which failure came first. A job on one host is a node without links.

Inside elastic() the ranks see to deaths themselves (losses.py), and a node that loses its parent
goes on as a root.
"""

from __future__ import annotations

import dataclasses
import math
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from mesh._launch.job import Job, Role, role_of
from mesh._launch.latecomers import Latecomers
from mesh._launch.link import Link, LinkEnded, Links, Message
from mesh._launch.losses import Losses, Restarts
from mesh._launch.meeting import Meeting, NodeFlags
from mesh._launch.process import describe_exit, name_signal
from mesh._launch.report import Outcome, Report, describe_failure, exit_code, follows_another
from mesh._launch.supervisor import CLEANUP_SECONDS, Exit, Supervisor

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# A scheduler signals all launchers. Copies that reach different ones this close together are one.
_SAME_SIGNAL_SECONDS = 2.0
# Once all ranks should have been killed, the other launchers have this long to say so.
_FAREWELL_SECONDS = 10.0


class Node:
    def __init__(
        self,
        supervisor: Supervisor,
        links: Links,
        meeting: Meeting,
        flags: NodeFlags,
        restarts: Restarts,
    ) -> None:
        self._supervisor = supervisor
        self._links = links
        self._flags = flags
        self._restarts = restarts
        self._name = meeting.name
        self._peers = dict(meeting.peers)
        self._parent = next(iter(self._peers)) if meeting.place.node != 0 else None
        self._awaited = set(self._peers)  # A node awaits its children, and then its parent.
        self._job: Job[Report] = Job(supervisor, flags.keep_going)
        self._losses = Losses(supervisor, restarts, flags.most_nodes > 1)
        # This is the latest exit that the job outlived, and how many calls had returned before.
        self._last_loss: tuple[int, Report] | None = None
        self._latecomers = Latecomers(links, flags, meeting, supervisor.log)
        self._is_orphan = self._is_leaving = self._is_elastic = False
        self._may_restart = True
        self._last_signals: dict[int, tuple[str, float]] = {}  # Each has its node and its time.
        self._unsent: deque[Message] = deque()  # A signal handler must not write to a link.
        self._outcome: Outcome | None = None

    def run(self) -> Outcome:
        """Returns when the job has ended on all nodes. Only the main thread can call this."""
        with ExitStack() as stack:
            for number, handler in self._signal_handlers().items():
                stack.callback(signal.signal, number, signal.signal(number, handler))
            self._wait_for_all_nodes()
            return self._conclude()

    def _wait_for_all_nodes(self) -> None:
        has_finished = False
        while True:
            self._exchange()
            self._job.stop_if_due()
            timeout = min(self._job.seconds_until_stop(), self._losses.end_stragglers())
            if self._supervisor.is_running or self._awaited - {self._parent}:
                timeout = min(timeout, self._take_latecomers())
            elif not has_finished and not self._is_leaving:
                has_finished = True
                if self._parent is not None:
                    self._parent.send({"type": "finished"})
            if not self._supervisor.is_running:
                left = self._supervisor.kill_time + _FAREWELL_SECONDS - time.monotonic()
                if self._is_leaving or not self._awaited or left <= 0:
                    return
                timeout = min(timeout, left)
            for ended in self._supervisor.wait(timeout, [self._links.fileno()]):
                self._note_own_exit(ended)

    def _take_latecomers(self) -> float:
        if self._supervisor.is_stopping:
            return math.inf
        if admitted := self._latecomers.admit(len(self._peers)):
            link, self._peers[link] = admitted
            self._awaited.add(link)
            _say(f"{self._peers[link]} joins the job")
        return self._latecomers.tend(self._is_orphan)

    def _conclude(self) -> Outcome:
        self._losses.refund_restarts()
        outcome = self._outcome or self._decide()
        # A launcher that has exited may be started again at once, for the next job.
        self._links.stop_listening()
        if not self._is_leaving:
            self._send({"type": "outcome", **outcome.to_json()}, but=self._parent)
        if not outcome.restarts:
            self._latecomers.refuse_all()
        return outcome

    def _decide(self) -> Outcome:
        report = self._job.failure
        if (
            report is None
            and self._last_loss
            and self._last_loss[0] >= self._losses.completed_calls
        ):
            report = self._last_loss[1]
        if report is None and self._awaited and not self._is_leaving:
            silent = ", ".join(sorted(self._peers[link] for link in self._awaited))
            report = Report(f"the job was told to stop, but {silent} did not confirm its end")
        may_restart = self._may_restart and self._restarts.are_left and not self._is_told_to_stop
        return Outcome(report, may_restart and report is not None and not report.is_final)

    def _send(self, message: Message, but: Link | None = None) -> None:
        for link in self._peers:
            if link is not but:
                link.send(message)

    def _exchange(self) -> None:
        while self._unsent:
            self._send(self._unsent.popleft())
        self._note_completions()
        self._is_elastic = self._losses.is_elastic  # A signal handler must not read the log.
        while event := self._links.next_event():
            link, message = event
            if isinstance(message, LinkEnded):
                self._lose(link, message.reason)
            elif link not in self._peers:
                self._latecomers.hear(link, message)
            elif message["type"] == "exit":
                report = Report(**message["report"])
                self._note_exit(message["rank"], Role(message["role"]), report, link)
            elif message["type"] == "loss":
                self._note_loss(message["calls"], Report(**message["report"]), link)
            elif message["type"] == "completed":
                self._note_completions(message["calls"], link)
            elif message["type"] == "signal":
                if self._deliver(message["number"], message["node"], message["is_repeated"]):
                    self._send(message, but=link)
            else:
                self._awaited.discard(link)
                if message["type"] == "outcome":
                    self._outcome = Outcome.from_json(message)

    def _lose(self, link: Link, reason: str) -> None:
        name = self._peers.pop(link, None)
        self._latecomers.forget(link)
        if link not in self._awaited:
            return
        self._awaited.remove(link)
        text = (
            f"{self._name} lost {name} ({reason}): that launcher was killed, its host is down, or "
            "the network is cut"
        )
        if link is self._parent:
            self._parent = None
            self._is_orphan = self._losses.has_been_elastic
        if self._losses.has_been_elastic:
            self._may_restart = False  # The ranks on the other side may still be training.
            _say(text)
        else:
            self._note_exit(None, Role.CAUSE, Report(text))

    def _note_own_exit(self, ended: Exit) -> None:
        losses, rank = self._losses, ended.rank
        where = f", on {self._name}" * (self._flags.most_nodes > 1)
        is_ending = self._is_told_to_stop or self._job.has_stopped
        if not losses.outlives(ended) or is_ending:
            how = "was the last inside elastic()" if losses.is_inside(rank) else "failed first"
            report = self._describe(ended, f"rank {rank} {how}{where}")
            is_final = losses.has_failed_inside(rank)
            role = role_of(ended, follows_another)
            return self._note_exit(rank, role, dataclasses.replace(report, is_final=is_final))
        report = describe_failure(ended, f"no rank finished elastic(). Rank {rank} was lost{where}")
        self._note_loss(losses.calls_completed_by(rank), report)
        if losses.calls_completed_by(rank) < losses.completed_calls:
            return _say(f"rank {rank}{where} has ended, after the others had finished without it")
        is_replaced = losses.replace(rank)
        count = f" (restart {self._restarts.used} of {self._restarts.most})"
        then = f"a replacement starts{count}" if is_replaced else "the job goes on without it"
        return _say(f"rank {rank}{where + ',' * bool(where)} {describe_exit(ended.status)}; {then}")

    @property
    def _is_told_to_stop(self) -> bool:
        return not self._last_signals.keys().isdisjoint(_ENDING_SIGNALS)

    def _note_exit(
        self, rank: int | None, role: Role, report: Report, source: Link | None = None
    ) -> None:
        if rank is not None:
            self._supervisor.mark_ended(rank)
        if self._job.note(role, report) and not self._is_leaving:
            message = {"rank": rank, "role": role.value, "report": dataclasses.asdict(report)}
            self._send({"type": "exit", **message}, but=source)

    def _note_loss(self, calls: int, report: Report, source: Link | None = None) -> None:
        if self._last_loss is None or calls >= self._last_loss[0]:
            self._last_loss = calls, report
        if self._parent not in (None, source):
            self._parent.send(
                {"type": "loss", "calls": calls, "report": dataclasses.asdict(report)}
            )

    def _note_completions(self, elsewhere: int = 0, source: Link | None = None) -> None:
        if self._losses.note_completions(elsewhere):
            self._send({"type": "completed", "calls": self._losses.completed_calls}, but=source)

    def _signal_handlers(self) -> dict[int, Callable[[int, Any], None]]:
        received = set()

        def forward(number: int, _: object) -> None:
            is_repeated = number in received and number in _ENDING_SIGNALS
            received.add(number)
            # A host of such a job that is preempted takes only its own ranks with it.
            if self._flags.is_range and number in (signal.SIGTERM, signal.SIGHUP):
                self._is_leaving = self._is_leaving or self._is_elastic
            if self._deliver(number, self._name, is_repeated) and not self._is_leaving:
                fields = {"number": number, "node": self._name, "is_repeated": is_repeated}
                self._unsent.append({"type": "signal", **fields})

        def suspend(*_: object) -> None:
            self._supervisor.signal(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)

        # An ignored signal stays so, as under nohup.
        ending = [n for n in _ENDING_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]
        return dict.fromkeys([*ending, signal.SIGUSR1, signal.SIGUSR2], forward) | {
            signal.SIGCONT: lambda number, _: self._supervisor.signal(number),
            signal.SIGTSTP: suspend,
        }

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

    def _describe(self, ended: Exit, headline: str) -> Report:
        if not ended.by_supervisor:
            return describe_failure(ended, headline)
        has_others = self._flags.most_nodes > 1
        if -ended.status == signal.SIGKILL:
            who = f"{self._name} " * has_others
            text = "was told to stop, and has killed the ranks that were still running"
        else:
            who = f"{self._last_signals.get(-ended.status, (self._name,))[0]} " * has_others
            text = f"received {name_signal(-ended.status)} and forwarded it, which ended "
            text += "its part in the job" if self._is_leaving else "the job"
        return Report(who + text, exit_code(ended))


def _say(text: str) -> None:
    print(f"mesh run: {text}", file=sys.stderr, flush=True)
