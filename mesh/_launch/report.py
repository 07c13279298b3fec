"""What `mesh run` says of a job that has failed."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from mesh._launch.process import describe_exit
from mesh._launch.supervisor import Exit

_LONGEST_REPORT = 16_000


@dataclass(frozen=True)
class Report:
    """How a job failed: what each launcher prints, and its exit code."""

    text: str
    code: int = 1
    is_final: bool = False  # The user's code raised inside elastic(), which no restart follows.


@dataclass(frozen=True)
class Outcome:
    report: Report | None
    restarts: bool  # Whether the whole job starts again.

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Outcome:
        return Outcome(fields["report"] and Report(**fields["report"]), fields["restarts"])


def exit_code(ended: Exit) -> int:
    return ended.status if ended.status >= 0 else 128 - ended.status


def describe_failure(ended: Exit, headline: str) -> Report:
    text = f"{headline}: it {describe_exit(ended.status)}"
    lines = _last_traceback(ended) or ended.stderr[-5:]
    if ended.status != 0 and any(map(str.strip, lines)):
        output = "\n".join(f"  {line.rstrip()}" for line in lines)[-_LONGEST_REPORT:]
        text += f". Its last output:\n{output.encode(errors='replace').decode()}"
    return Report(text, exit_code(ended))


def follows_another(failure: Exit) -> bool:
    return any("mesh.PeerDiedError: " in line for line in _last_traceback(failure))


def _last_traceback(failure: Exit) -> list[str]:
    starts = [
        i for i, line in enumerate(failure.stderr) if "Traceback (most recent call last)" in line
    ]
    # A rank that was killed, or that chose its exit code, may have survived an earlier traceback.
    return failure.stderr[starts[-1] :] if starts and failure.status == 1 else []
