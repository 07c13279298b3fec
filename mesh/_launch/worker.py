"""The program of each process that spawn() starts."""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import traceback

from mesh._errors import PeerDiedError
from mesh._launch.spawn import Outcome
from mesh._runtime import by_value
from mesh._runtime.world import end_session


def main(task_file: int, outcome_file: int) -> None:
    os.set_inheritable(outcome_file, False)
    outcome = _run(task_file)
    with open(outcome_file, "wb") as file:
        pickle.dump(outcome, file)
    if outcome.traceback is not None:
        end_session(crashed=True)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # A normal exit would wait for threads that the function left behind.


def _run(task_file: int) -> Outcome:
    rank = int(os.environ["ROLE_RANK"])
    try:
        # The file is mapped and not read, because all ranks share the descriptor's position.
        with mmap.mmap(task_file, 0, prot=mmap.PROT_READ) as task:
            os.close(task_file)
            sys.path[:], sys.argv[:] = pickle.load(task)
            function, args = pickle.load(task)
        result = function(rank, *args)
        try:
            return Outcome(by_value.dumps(result))
        except Exception as error:
            raise TypeError(f"the result of rank {rank} cannot be pickled: {error}") from error
    except SystemExit:
        raise
    except BaseException as error:
        try:
            pickled = by_value.dumps(error)
        except Exception:
            pickled = None
        return Outcome(pickled, traceback.format_exc(), isinstance(error, PeerDiedError))
