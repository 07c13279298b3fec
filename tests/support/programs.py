"""Random programs of messages and collectives, with their one-process answers."""

import random

import torch
import torch.distributed as dist
from hypothesis import strategies as st

import mesh as mon
from support.tensors import DTYPES, LAYOUTS, assert_same, laid_out, reduced, reductions_for, values

THRESHOLDS = [32, 64, 128, 192, 448, 512, 1024, 2048, 4096]
COLLECTIVES = [
    "barrier",
    "broadcast",
    "all_reduce",
    "reduce",
    "all_gather",
    "all_gather_single",
    "gather",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_single",
    "all_to_all",
    "all_to_all_single",
]


@st.composite
def tensor_specs(draw, size, thresholds, layouts):
    dtype = draw(st.sampled_from(DTYPES))
    around = st.builds(
        lambda at, times, off: max(0, at * times // dtype.itemsize + off),
        st.sampled_from(thresholds),
        st.sampled_from([1, 1, size]),
        st.integers(-1, 1),
    )
    layout = st.sampled_from(layouts)
    return {
        "dtype": dtype,
        "count": draw(st.integers(0, 9) | around | around),
        "layouts": draw(
            layout.map(lambda one: [one] * size) | st.lists(layout, min_size=size, max_size=size)
        ),
        "seed": draw(st.integers(0, 1000)),
    }


@st.composite
def collective_programs(draw, worlds, thresholds, layouts=LAYOUTS):
    world = draw(st.sampled_from(worlds))
    steps = []
    for _ in range(draw(st.integers(1, 6))):
        step = draw(tensor_specs(world[0], thresholds, layouts))
        step["name"] = draw(st.sampled_from(COLLECTIVES))
        step["op"] = draw(st.sampled_from(reductions_for(step["dtype"])))
        step["root"] = draw(st.integers(0, world[0] - 1))
        step["uneven"] = draw(st.booleans())
        step["options"] = {
            "async_op": draw(st.booleans()),
            "timeout": draw(st.sampled_from([None, 60])),
        }
        steps.append(step)
    return world, steps


def plan_collective(step, rank, size, exact):
    """This rank's arguments, the outputs among them, and what those must hold."""
    name, op, root, dtype, count = (step[key] for key in ("name", "op", "root", "dtype", "count"))
    members = range(size)
    global_root = step.get("global_root", root)

    def length(*which):
        return (
            random.Random(str((step["seed"], which))).randint(0, count) if step["uneven"] else count
        )

    def block(source, target=0, n=count):
        data = values(n, dtype, step["seed"], source, target)
        # Between hosts the order of a sum is not promised, so there it must not matter.
        return data if exact or not dtype.is_floating_point else data.round().clamp(-2, 2)

    def own(data):
        return laid_out(data, step["layouts"][rank])

    def blank(n=count):
        return own(torch.zeros(n, dtype=dtype))

    mine, everyone = own(block(rank)), [block(member) for member in members]
    match name:
        case "barrier":
            return (), [], []
        case "broadcast":
            return (mine, global_root), [mine], [block(root)]
        case "all_reduce":
            return (mine, op), [mine], [reduced(everyone, op)]
        case "reduce":
            return (
                (mine, global_root, op),
                [mine],
                [reduced(everyone, op) if rank == root else block(rank)],
            )
        case "all_gather":
            expected = [block(member, n=length(member)) for member in members]
            outputs = [blank(len(part)) for part in expected]
            return (outputs, own(expected[rank])), outputs, expected
        case "all_gather_single":
            output = blank(count * size)
            return (output, mine), [output], [torch.cat(everyone)]
        case "gather":
            outputs = [blank() for _ in members if rank == root]
            return (mine, outputs, global_root), outputs, everyone[: len(outputs)]
        case "scatter":
            output = blank()
            return (
                (output, [own(part) for part in everyone if rank == root], global_root),
                [output],
                [block(rank)],
            )
        case "reduce_scatter":
            output, inputs = (
                blank(length(rank)),
                [own(block(rank, to, length(to))) for to in members],
            )
            return (
                (output, inputs, op),
                [output],
                [reduced([block(m, rank, length(rank)) for m in members], op)],
            )
        case "reduce_scatter_single":
            output, whole = blank(), own(torch.cat([block(rank, to) for to in members]))
            return (output, whole, op), [output], [reduced([block(m, rank) for m in members], op)]
    inputs = [block(rank, to, length(rank, to)) for to in members]
    expected = [block(source, rank, length(source, rank)) for source in members]
    if name == "all_to_all":
        outputs = [blank(len(part)) for part in expected]
        return (outputs, list(map(own, inputs))), outputs, expected
    output, whole = (
        tensor.reshape(-1) for tensor in (blank(sum(map(len, expected))), own(torch.cat(inputs)))
    )
    splits = [list(map(len, parts)) if step["uneven"] else None for parts in (expected, inputs)]
    return (output, whole, *splits), [output], [torch.cat(expected)]


def run_collectives(rank, steps, exact, group=None):
    """With a group, `rank` and the roots of the steps count within it."""
    checks = []
    for step in steps:
        if group is not None:
            step = step | {"global_root": dist.get_global_rank(group, step["root"])}
        args, outputs, expected = plan_collective(step, rank, mon.get_world_size(group), exact)
        work = getattr(mon, step["name"])(*args, group=group, **step["options"])
        # NCCL multiplies by a rounded 1/n before it sums, and rounds at every step.
        is_rounded = step["op"] == "avg" and not exact and step["layouts"][0].startswith("gpu")
        checks.append((work, outputs, expected, is_rounded))
    for work, outputs, expected, is_rounded in reversed(checks):
        if work is not None:
            work.wait()
        for output, answer in zip(outputs, expected, strict=True):
            has_error = is_rounded and (answer.is_floating_point() or answer.is_complex())
            assert_same(output, answer, 4 * torch.finfo(answer.dtype).eps if has_error else 0)


@st.composite
def message_programs(draw, worlds, thresholds, layouts=LAYOUTS):
    world = draw(st.sampled_from(worlds))
    rank = st.integers(0, world[0] - 1)
    extras = st.fixed_dictionaries(
        {
            "src": rank,
            "dst": rank,
            "tag": st.integers(0, 2),
            "blocking": st.booleans(),
            "timeout": st.sampled_from([None, 60]),
        }
    )
    messages = draw(
        st.lists(
            st.builds(dict.__or__, tensor_specs(world[0], thresholds, layouts), extras),
            min_size=1,
            max_size=20,
        )
    )
    return world, messages, draw(st.integers(0, 1000))


def run_messages(rank, messages, order_seed, may_block):
    """Sends everything first, then receives in a random order that keeps each sender and tag's."""
    works, queues = [], {}
    for index, message in enumerate(messages):
        data = values(message["count"], message["dtype"], index, message["seed"])
        if message["src"] == rank:
            buffer = laid_out(data, message["layouts"][rank])
            options = {"tag": message["tag"], "timeout": message["timeout"]}
            if message["blocking"] and may_block:
                mon.send(buffer, message["dst"], **options)
                buffer[...] = 0  # It may be reused at once.
            else:
                works.append(mon.isend(buffer, message["dst"], **options))
        if message["dst"] == rank:
            queues.setdefault((message["src"], message["tag"]), []).append((message, data))

    chance, checks = random.Random(order_seed), []
    while queues:
        src, tag = key = chance.choice(sorted(queues))
        message, data = queues[key].pop(0)
        if not queues[key]:
            del queues[key]
        buffer = laid_out(torch.zeros_like(data), message["layouts"][-1])
        if chance.random() < 0.5:
            assert mon.recv(buffer, src, tag=tag, timeout=message["timeout"]) == src
        else:
            works.append(mon.irecv(buffer, src, tag=tag))
        checks.append((buffer, data))
    for work in works:
        work.wait()
    for buffer, data in checks:
        assert_same(buffer, data)
    mon.barrier()
    assert [mon.probe(tag=tag) for tag in range(3)] == [None] * 3
    mon.barrier()
