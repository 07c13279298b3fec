"""Checks that the C++ tests catch faults: `make test-mutations`, or `mutate.py [FILE...]`.

Each mutation changes one line of the engine, in a temporary copy, and the tests of its topic must
then fail. This fails if they pass, or if a mutation's pattern is no longer in its file.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++20", "-O0", "-w", "-pthread", "-Icsrc"]
JOBS = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", len(os.sched_getaffinity(0))))
SECONDS_PER_TEST = 20  # Many mutants hang, and each of those takes this long.

# A header's mutant is compiled into the one source file that uses the changed function.
USERS = {"p2p/flow_control.h": "p2p/inbox.cpp"}


class Mutation(NamedTuple):
    tests: str
    file: str
    old: str
    new: str

    @property
    def source(self) -> Path:
        return Path("csrc", USERS.get(self.file, self.file))


# For each file of tests and each file of the engine, these are the old and the new text.
CHANGES = {
    ("matching_test", "p2p/matching.cpp"): [
        ("any->order < exact->order", "any->order > exact->order"),
        ("arrival->order < oldest->order", "false"),
        (" || request->generation != header.generation", ""),
        ("bucket_of(*request).push_back(", "bucket_of(*request).insert_after(nullptr, "),
    ],
    ("protocol_test", "p2p/matching.cpp"): [
        ("before && before->order > request.order", "false"),
    ],
    ("protocol_test", "p2p/inbox.cpp"): [
        ("request.count() == header.count", "request.count() >= header.count"),
        ("arrival->order = next_front_order_--;", ""),
        ("if (request.arrival->is_direct()) return false;", ""),
    ],
    ("protocol_test", "p2p/arrival.cpp"): [
        ("copy_bytes(storage.data(), target.data(), received);", ""),
        ("copy_bytes(request.data.data(), target.data(), received);", ""),
    ],
    ("protocol_test", "p2p/outbox.cpp"): [
        ("owes_frames() || !try_send(request)", "!try_send(request)"),
        ("notify({.kind = FrameKind::withdraw, .count = id});", ""),
        ("if (direct) copies_in_use_[rendezvous.copy] = false;", ""),
    ],
    ("protocol_test", "p2p/direct_copy.cpp"): [
        ("(chunks.count - ++pushed)", "(pushed++)"),
    ],
    ("flow_control_test", "p2p/flow_control.h"): [
        (" || arrival.peer->buffered_messages == 0", ""),
        ("if (buffered_bytes_ > limit_) return;", ""),
        ("throttled_.back()->throttled = false;", ""),
    ],
    ("flow_control_test", "p2p/outbox.cpp"): [
        ("!is_step(request.tag) && connection_.out", "connection_.out"),
    ],
    ("stream_test", "transport/network/network_connection.cpp"): [
        ("if (unread_.empty()) publish_incoming();", "if (unread_.size() < 2) publish_incoming();"),
        ("return sent_ == total;", "return true;"),
        ("data.data() + taken + gone,", "data.data() + taken,"),
        ("copy_bytes(payload.data(), placement.target.data() + filled, present);", ""),
        ("placement->filled += bytes;", "placement->filled = bytes;"),
    ],
    ("stream_test", "p2p/inbox.cpp"): [
        ("frame.bytes > arrival.bytes - arrival.received", "frame.bytes > arrival.bytes"),
        ("unexpected_.has_successor(*arrival) ?", "false ?"),
    ],
    ("membership_test", "runtime/membership.cpp"): [
        ("protocol_.drain(*peer);", ""),
        ("reported_dead.insert(rank).second", "reported_dead.insert(rank).second | true"),
        ("absent < group.size() - 1", "absent < group.size() - 2"),
        ("if (is_absent(send->group->context, rank))", "if (true)"),
        (" || notice.heard <= started", ""),
    ],
    ("cancellation_test", "runtime/cancellation.cpp"): [
        ("protocol_.inbox.discard_scope(scope);", ""),
        ("waiting->order < leaver->second.order", "waiting->order <= leaver->second.order"),
        ("if (!record.leavers.contains(rank)) inside", "inside"),
        ("if (record.is_cancelled_here) catch_up", "catch_up"),
        ("request->scope != scope ||", "request->scope == 0 ||"),
    ],
    ("cancellation_test", "p2p/inbox.cpp"): [
        ("if (is_discarded(scope)) return;", ""),
        ("if (is_discarded(receive.scope)) return;", ""),
        ("refusal ? refusal(*request)", "false ? refusal(*request)"),
    ],
    ("group_control_test", "collective/group_control.cpp"): [
        (".position = finished_", ".position = 0"),
        ("finished_ = 0;", ""),
        ("scope->opened > cause.heard ||", ""),
    ],
    ("group_control_test", "runtime/membership.cpp"): [
        ("departure.position < lowest->departure.position", "false"),
        ("group.generation) <= 0)", "group.generation) <= 1)"),
    ],
    ("poller_test", "transport/poller.cpp"): [
        ("is_polled.store(false,", "is_polled.store(true,"),
        ("for (const Connection* connection : overflow_) flag(*connection);", ""),
    ],
    ("endpoint_test", "transport/endpoint_handshakes.cpp"): [
        (" && hello.generation == options_.generation", ""),
        ("!watched.is_local && own_call_prevails(peer)", "false"),
    ],
    ("endpoint_test", "transport/endpoint.cpp"): [
        ("if (connection->is_established()) return false;", ""),
    ],
    ("attachments_test", "transport/network/attachments.cpp"): [
        ("sent_ += is_message;", "++sent_;"),
        ("copy_bytes(target_ + filled_,", "copy_bytes(target_,"),
    ],
    ("attachments_test", "transport/network/network_connection.cpp"): [
        ("in.count_bytes(FrameKind::data, id)", "0"),
    ],
    ("authentication_test", "transport/network/authentication.cpp"): [
        ("!equal_in_constant_time(incoming_.mac, mac_of_step())", "false"),
        ("if (step_ > 0) std::ranges::copy(nonces_[1]", "if (false) std::ranges::copy(nonces_[1]"),
    ],
    ("network_test", "collective/network/recursive_doubling.cpp"): [
        (" || scope != other.scope", ""),
    ],
    ("peer_table_test", "transport/peer_table.cpp"): [
        ("if (concerns_others(notice.state)) endpoint_", "if (is_death(notice.state)) endpoint_"),
        ("neighbour.notices_sent = 0;", ""),
    ],
}
MUTATIONS = [Mutation(*place, *change) for place, changes in CHANGES.items() for change in changes]


class Copy:
    """The engine and its tests in a temporary folder, compiled without optimisation."""

    def __init__(self, folder: Path, mutations: list[Mutation]) -> None:
        self.folder = folder
        for part in ("csrc", "tests/cpp"):
            shutil.copytree(ROOT / part, folder / part)
        self.precompile_standard_headers()
        self.sources = self.list_sources({mutation.source for mutation in mutations})
        # The files of tests are not written to share their names, so each is compiled alone.
        self.sources += {Path(f"tests/cpp/{mutation.tests}.cpp") for mutation in mutations}
        with ThreadPoolExecutor(JOBS) as pool:
            self.objects = list(pool.map(self.compile, self.sources))

    def run_compiler(self, *arguments: str | Path) -> None:
        subprocess.run([*COMPILER, *arguments], cwd=self.folder, check=True)

    def precompile_standard_headers(self) -> None:
        texts = (path.read_text() for path in self.folder.rglob("*.h"))
        includes = {line for text in texts for line in re.findall(r"#include <[a-z_]+>\n", text)}
        (self.folder / "standard.h").write_text("".join(sorted(includes)))
        self.run_compiler("-x", "c++-header", "standard.h")

    def list_sources(self, mutated: set[Path]) -> list[Path]:
        """Merges the files of each folder that are not mutated, which compiles far quicker."""
        merged = defaultdict(str)
        for path in sorted(self.folder.rglob("*.cpp")):
            source = path.relative_to(self.folder)
            is_needed = source.parts[1] not in ("torch", "python") and "_test" not in source.stem
            if source not in mutated and is_needed:
                merged[source.parts[1]] += f'#include "{source}"\n'
        # The kernels of one instruction set stand in for all.
        merged["kernels"] = (
            "#define MESH_FIND_KERNEL find_kernel_portable\n"
            "#define find_kernel_avx2 find_kernel_portable\n"
            "#define find_kernel_avx512 find_kernel_portable\n" + merged["kernels"]
        )
        for name, text in merged.items():
            (self.folder / f"{name}.cpp").write_text(text)
        return [*mutated, *(Path(f"{name}.cpp") for name in merged)]

    def compile(self, source: Path, suffix: str = ".o") -> Path:
        self.run_compiler("-include", "standard.h", "-c", source, "-o", source.with_suffix(suffix))
        return source.with_suffix(suffix)

    def first_failure(self, objects: list[Path], *tests: str) -> str | None:
        self.run_compiler(*objects, "-ldl", "-o", "core_tests")
        command = ["./core_tests", "--first-failure", f"--seconds={SECONDS_PER_TEST}", *tests]
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if result.returncode == 0:
            return None
        failure = re.search(r"^FAILED .* (\w+)$", result.stdout, re.MULTILINE)
        if not failure:
            sys.exit(f"the tests did not run:\n{result.stdout}{result.stderr}")
        return failure[1]

    def test_that_catches(self, mutation: Mutation) -> str | None:
        path = self.folder / "csrc" / mutation.file
        original = path.read_text()
        path.write_text(original.replace(mutation.old, mutation.new))
        mutant = self.compile(mutation.source, ".mutant.o")
        path.write_text(original)
        # Of several copies of an inline function, the linker keeps the first.
        others = [other for other in self.objects if other != mutation.source.with_suffix(".o")]
        return self.first_failure([mutant, *others], mutation.tests)


def main(files: list[str]) -> None:
    mutations = [m for m in MUTATIONS if not files or any(file in m.file for file in files)]
    stale = [m for m in mutations if (ROOT / "csrc" / m.file).read_text().count(m.old) != 1]
    if stale:
        sys.exit("\n".join(f"{m.file} does not have exactly one `{m.old}`" for m in stale))
    caught = 0
    with tempfile.TemporaryDirectory(prefix="mesh-mutants-") as folder:
        copy = Copy(Path(folder), mutations)
        if test := copy.first_failure(copy.objects, *{mutation.tests for mutation in mutations}):
            sys.exit(f"{test} fails without any mutation")
        for mutation in mutations:
            test = copy.test_that_catches(mutation)
            caught += test is not None
            print(f"{mutation.file}: `{mutation.old}` -> `{mutation.new}`")
            print(f"    caught by {test}" if test else "    SURVIVED", flush=True)
    print(f"{caught} of {len(mutations)} mutants caught")
    sys.exit(caught != len(mutations))


if __name__ == "__main__":
    main(sys.argv[1:])
