"""`mesh run --nnodes`: launchers that meet, disagree, fail and are signalled."""

import json
import random
import re
import signal
import socket
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
from support.launchers import Launcher, free_port
from support.namespaces import connect, namespaces, needs_namespaces
from support.system import descendants, eventually, is_gone, run

from mesh._launch.link import LinkEnded, Links

# A rank does what its file says, once that appears.
OBEDIENT = """
    import os, pathlib, signal, sys, time
    for name in sys.argv[1:]:
        signal.signal(getattr(signal, name), lambda number, _: os.write(1, b"got %d\\n" % number))
    print("ready")
    order = pathlib.Path(__file__).with_name("order" + os.environ["RANK"])
    while not order.exists():
        time.sleep(0.005)
    exec(order.read_text())
"""


class Job:
    def __init__(self, folder, program):
        self.port = free_port()
        self.launchers = []
        self._folder = folder
        self._program = program

    def start(self, node, nnodes=2, *flags, n=1, program=None, master="127.0.0.1", **options):
        where = ["--master-addr", master, "--master-port", self.port]
        arguments = ["-n", n, "--nnodes", nnodes, "--node-rank", node, *where, *flags]
        return self.launch(*arguments, *(program or [self._program]), **options)

    def launch(self, *arguments, **options):
        stem = self._folder / f"launcher{len(self.launchers)}"
        self.launchers.append(Launcher(stem, arguments, **options))
        return self.launchers[-1]

    def start_all(self, nnodes, *flags, handling=(), **options):
        program = [self._program, *handling]
        nodes = [self.start(i, nnodes, *flags, program=program, **options) for i in range(nnodes)]
        for node in nodes:
            node.await_output("ready")
        return nodes

    def order(self, code, *ranks):
        for rank in ranks:
            (draft := self._folder / "draft").write_text(code)
            draft.rename(self._folder / f"order{rank}")


@pytest.fixture
def job(tmp_path, script):
    job = Job(tmp_path, script(OBEDIENT, "obedient.py"))
    yield job
    for launcher in job.launchers:
        launcher.close()


def is_listening(launcher):
    return any(s.status == "LISTEN" for s in psutil.Process(launcher.pid).net_connections())


def test_launchers_start_in_any_order_and_number_the_ranks(job, script):
    program = script("import json, os; print(json.dumps(dict(os.environ)))")
    last = job.start(2, 3, "--tag-output", n=2, program=[program], master="localhost")
    spelled = f"--nproc_per_node=1 --nnodes=3 --node_rank=1 --master_port={job.port}"
    middle = job.launch(*spelled.split(), "--master_addr=localhost", program)
    spelled = f"--nproc-per-node 2 --nnodes 3 --master-addr localhost --master-port {job.port}"
    first = job.launch(*spelled.split(), program)
    assert [(node.wait(), node.stderr) for node in (first, middle, last)] == [(0, "")] * 3
    assert sorted(line[:4] for line in last.stdout.splitlines()) == ["[3] ", "[4] "]
    lines = (first.stdout + middle.stdout + last.stdout).splitlines()
    seen = [json.loads(line[line.index("{") :]) for line in lines]
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    places = sorted("".join(env[name] for name in names) for env in seen)
    assert places == ["0020", "1120", "2011", "3022", "4122"]
    names = ("WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
    (common,) = {tuple(env[name] for name in names) for env in seen}
    assert common[:3] == ("5", "3", "localhost")


def test_on_one_host_the_ranks_get_the_given_address_and_port(job, script):
    program = script("import os; print(os.environ['MASTER_ADDR'], os.environ['MASTER_PORT'])")
    alone = job.start(0, 1, program=[program], master="localhost")
    assert (alone.wait(), alone.stdout) == (0, f"localhost {job.port}\n")


@pytest.mark.parametrize("victim", [0, 2])
def test_a_failure_ends_all_nodes_and_each_prints_it(job, victim):
    nodes = job.start_all(3)
    ranks = [pid for node in nodes for pid in descendants(node.pid)]
    job.order("raise KeyError('the real cause')", victim)
    assert [node.wait() for node in nodes] == [1] * 3 and all(map(is_gone, ranks))
    (report,) = {node.report for node in nodes}
    assert report.startswith(f"rank {victim} failed first, on node {victim} (")
    assert report.endswith("KeyError: 'the real cause'")


def test_a_cause_beats_an_earlier_consequence_and_reaches_a_node_that_has_finished(job):
    nodes = job.start_all(3)
    ranks = [descendants(node.pid)[0] for node in nodes]
    job.order("", 1)
    job.order("raise Exception('mesh.PeerDiedError: rank 2')", 0)
    eventually(lambda: is_gone(ranks[0]) and is_gone(ranks[1]))
    job.order("sys.exit(7)", 2)
    assert [node.wait() for node in nodes] == [7] * 3
    assert all(node.report.startswith("rank 2 failed first") for node in nodes)


def test_with_keep_going_the_other_nodes_finish(job):
    nodes = job.start_all(2, "--keep-going")
    (victim,) = descendants(nodes[0].pid)
    job.order("sys.exit(3)", 0)
    eventually(lambda: is_gone(victim))
    job.order("time.sleep(0.2); print('survived')", 1)
    assert [node.wait() for node in nodes] == [3, 3] and "survived" in nodes[1].stdout


def test_a_rank_in_init_learns_that_one_of_another_node_has_ended(job):
    nodes = job.start_all(2)
    job.order("", 1)
    job.order("import mesh; mesh.init()", 0)
    assert [node.wait() for node in nodes] == [1, 1]
    assert "rank 1 ended before start-up had finished" in nodes[1].report


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_launcher_is_named(job, victim):
    nodes = job.start_all(3)
    ranks = [pid for node in nodes for pid in descendants(node.pid)]
    nodes.pop(victim).signal(signal.SIGKILL)
    for node in nodes:
        assert node.wait() == 1 and f"lost node {victim} (" in node.report
    eventually(lambda: all(map(is_gone, ranks)))


def test_launchers_that_are_lost_together_are_named(job):
    first, *lost, last = job.start_all(4)
    # Node 0 then finds both ends at one look.
    first.signal(signal.SIGSTOP)
    for node in lost:
        node.close()
    first.signal(signal.SIGCONT)
    for node in (first, last):
        assert node.wait() == 1 and re.match(r"node 0 \S+ lost node [12] ", node.report)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_launcher_that_is_killed_before_the_start_is_named(job, victim):
    nodes = [
        job.start(node, 3, patches={"mesh._launch.meeting._LINGER_SECONDS": 0}) for node in (0, 1)
    ]

    def has_said_hello():
        filtered = run("ss", "-Htni", f"sport = {job.port}").stdout
        # The handshake has 64 bytes, and the second column counts those not yet read.
        received = int(filtered.partition("bytes_received:")[2].partition(" ")[0] or 0)
        return received > 64 and filtered.split()[1] == "0"

    eventually(has_said_hello)
    nodes.pop(victim).signal(signal.SIGKILL)
    assert nodes[0].wait() == 1 and "Traceback" not in nodes[0].stderr
    assert f"lost node {victim}" in nodes[0].stderr and "before the job started" in nodes[0].stderr


def test_nodes_that_never_come_are_named(job):
    soon = {"MESH_STARTUP_TIMEOUT": "0.3"}
    alone = job.start(1, env=soon | {"MESH_WARN_AFTER": "0"})
    assert alone.wait() == 1 and "still waiting" in alone.stderr
    assert f"node 0 at 127.0.0.1 port {job.port} never came (Connection refused)" in alone.stderr
    first = job.start(0, 4, patches={"mesh._launch.meeting._LINGER_SECONDS": 0})
    eventually(lambda: is_listening(first))
    for node in (job.start(2, 4, env={"MESH_STARTUP_TIMEOUT": "1"}), first):
        assert node.wait() == 1 and "nodes 1, 3 never came" in node.stderr
        assert "node 0 listens only for launchers of its own host" in node.stderr


@pytest.mark.parametrize(
    ("odd", "options", "text"),
    [
        ((2, 4), {}, "--nnodes differs: 3 against 4"),
        ((1, 3), {}, "two launchers have --node-rank 1"),
        ((2, 3, "--keep-going"), {}, "--keep-going differs"),
        ((2, 3), {"patches": {"mesh.__version__": "0.0"}}, "the version of mesh differs"),
    ],
)
def test_launchers_that_disagree_all_say_so(job, odd, options, text):
    patient = {"mesh._launch.meeting._LINGER_SECONDS": 60}
    for node in (job.start(*odd, **options), job.start(1, 3), job.start(0, 3, patches=patient)):
        assert (node.wait(), node.stdout) == (1, "") and text in node.stderr


def test_a_second_launcher_for_a_node_leaves_a_running_job_alone(job):
    nodes = job.start_all(2)
    for node, text in ((1, "no place for another --node-rank 1"), (0, "with --node-rank 0")):
        late = job.start(node)
        assert late.wait() == 1 and text in late.stderr
    job.order("", 0, 1)
    assert [node.wait() for node in nodes] == [0, 0]


def test_a_port_where_something_else_listens_is_named(job):
    with socket.create_server(("127.0.0.1", job.port)) as other:
        other.settimeout(60)
        node = job.start(1)
        with other.accept()[0] as connection:
            connection.sendall(b"220 this is some other service, with a long greeting\r\n")
            assert node.wait() == 1 and "is no launcher" in node.stderr


def test_a_signal_to_one_launcher_or_to_all_reaches_each_rank_once(job):
    wide = {"mesh._launch.node._SAME_SIGNAL_SECONDS": 60}
    nodes = job.start_all(3, handling=["SIGUSR1", "SIGUSR2", "SIGTERM"], patches=wide)
    expected = "ready\n"
    for number, recipients in (
        (signal.SIGUSR1, nodes[1:2]),
        (signal.SIGUSR1, nodes[1:2]),
        (signal.SIGUSR2, nodes),
        (signal.SIGTERM, nodes),
    ):
        expected += f"got {number}\n"
        for node in recipients:
            node.signal(number)
        for node in nodes:
            node.await_output(expected)
    job.order("time.sleep(0.1)", 0, 1, 2)
    assert [(node.wait(), node.stdout, node.stderr) for node in nodes] == [(0, expected, "")] * 3


def test_every_launcher_says_which_was_signalled(job):
    nodes = job.start_all(2)
    nodes[1].signal(signal.SIGTERM)
    for node in nodes:
        assert node.wait() == 128 + signal.SIGTERM
        assert node.report.startswith("node 1 (") and "received SIGTERM" in node.report


def test_a_second_ctrl_c_ends_the_job_although_a_launcher_is_suspended(job):
    brief = {"mesh._launch.node._FAREWELL_SECONDS": 0.2}
    first, second = job.start_all(2, handling=["SIGINT"], patches=brief)
    second.signal(signal.SIGSTOP)
    first.signal(signal.SIGINT)
    first.await_output("got")
    first.signal(signal.SIGINT)
    assert first.wait() == 128 + signal.SIGKILL
    second.signal(signal.SIGCONT)
    assert second.wait() == 128 + signal.SIGKILL and second.report == first.report


def test_strangers_and_wrong_secrets_cost_little_and_hold_nothing_up(job):
    right = {"MESH_SECRET": "the right one"}
    first = job.start(0, env=right)
    eventually(lambda: is_listening(first))
    before = psutil.Process(first.pid).num_fds()
    with ExitStack() as stack:
        for index in range(400):
            stranger = stack.enter_context(socket.create_connection(("127.0.0.1", job.port), 30))
            with suppress(ConnectionError):
                stranger.sendall(random.Random(index).randbytes([0, 63, 0, 5000][index % 4]))
        for secret in ("another", ""):
            wrong = job.start(1, env={"MESH_SECRET": secret})
            assert wrong.wait() == 1 and "do not have the same MESH_SECRET" in wrong.stderr
        assert psutil.Process(first.pid).num_fds() <= before + 130
        second = job.start(1, env=right)
        second.await_output("ready")
        job.order("", 0, 1)
        assert [(node.wait(), node.stderr) for node in (first, second)] == [(0, "")] * 2


def test_more_launchers_than_there_is_room_for_strangers_all_get_through(monkeypatch):
    monkeypatch.setattr("mesh._launch.link._MOST_STRANGERS", 4)
    monkeypatch.setattr("mesh._launch.link._ACCEPTS_PER_ROUND", 3)
    with ExitStack() as stack:
        listener, *callers = (stack.enter_context(closing(Links())) for _ in range(13))
        listener.listen("127.0.0.1", port := free_port())
        for number, caller in enumerate(callers):
            caller.dial("127.0.0.1", port, {"number": number})
        heard = []

        def have_all_been_heard():
            assert not any(caller.next_event() for caller in callers)
            if event := listener.next_event():
                heard.append(event[1]["number"])
            return len(heard) == len(callers)

        eventually(have_all_been_heard)
        assert sorted(heard) == list(range(12))


@pytest.mark.parametrize("fault", [None, "changed", "repeated"])
def test_a_link_never_carries_the_secret_and_decodes_only_what_was_signed(monkeypatch, fault):
    monkeypatch.setenv("MESH_SECRET", "a secret to look for")
    with ExitStack() as stack:
        listener, caller = (stack.enter_context(closing(Links())) for _ in range(2))
        listener.listen("127.0.0.1", port := free_port())
        relay = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        caller.dial(*relay.getsockname(), {"count": 1})
        caller.next_event()
        near = stack.enter_context(relay.accept()[0])
        far = stack.enter_context(socket.create_connection(("127.0.0.1", port)))

        def carry(links, source, target, change=lambda data: data):
            assert links.next_event(1) is None
            source.settimeout(20)
            data = source.recv(4096)
            assert b"a secret" not in data
            target.sendall(change(data))
            return data

        carry(listener, far, near)
        hello = carry(caller, near, far)[64:]  # A challenge and a proof come first.
        assert listener.next_event(1)[1] == {"count": 1}
        near.sendall(proof := far.recv(4096))
        assert b"a secret" not in proof
        caller.dialled.send({"count": 2})
        changes = {"changed": lambda data: data.replace(b"2}", b"3}"), "repeated": lambda _: hello}
        carry(caller, near, far, changes.get(fault, bytes))
        expected = LinkEnded("A message had a wrong signature") if fault else {"count": 2}
        assert listener.next_event(1)[1] == expected


@pytest.fixture
def hosts():
    with namespaces(2) as names:
        connect(names, ["cable"] * 2, ["10.77.0.1/24", "10.77.0.2/24"])
        yield names


@needs_namespaces
def test_a_job_runs_across_a_cable_and_ends_on_both_sides_when_it_is_cut(job, hosts):
    options = {"env": {"MESH_SECRET": "s"}, "patches": {"mesh._launch.link._SILENCE_SECONDS": 2}}
    nodes = [job.start(i, master="10.77.0.1", network=hosts[i], **options) for i in (1, 0)]
    work = (
        "import torch, mesh; mesh.init(); total = torch.tensor(3 + mesh.get_rank()); "
        "mesh.all_reduce(total); print('sum', total.item()); time.sleep(100)"
    )
    job.order(work, 0, 1)
    for node in nodes:
        node.await_output("sum 7")
    run("ip", "-n", hosts[0], "link", "set", "cable", "down")
    for other, node in enumerate(nodes):
        assert node.wait() == 1
        assert f"lost node {other} (" in node.report and "network is cut" in node.report


@needs_namespaces
def test_a_rank_does_not_wait_for_a_rank_0_that_has_ended_after_another(job, hosts):
    options = {"master": "10.77.0.1", "env": {"MESH_STARTUP_TIMEOUT": "30"}}
    nodes = [job.start(i, n=2 - i, network=hosts[i], **options) for i in (0, 1)]
    nodes[0].await_output("ready", 2)
    ranks = descendants(nodes[0].pid)
    job.order("", 1)
    eventually(lambda: any(map(is_gone, ranks)))
    job.order("time.sleep(0.2)", 0)
    job.order("import mesh; mesh.init()", 2)
    for node in nodes:
        assert node.wait() == 1 and "ended before start-up had finished" in node.report


@needs_namespaces
def test_two_hosts_that_are_both_node_0_say_so(job, hosts):
    for node in [job.start(0, master="10.77.0.1", network=host) for host in hosts]:
        assert node.wait() == 1 and "two launchers have --node-rank 0" in node.stderr
