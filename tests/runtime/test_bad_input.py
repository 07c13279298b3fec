"""Wrong arguments raise at once, name the cause, and send nothing."""

import re

import numpy as np
import pytest
import torch

import mesh as mon

ONE = torch.ones(1)


def read_only():
    array = np.ones(2)
    array.flags.writeable = False
    return array


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


CASES = [
    (lambda: mon.send(ONE, 2), ValueError, "dst=2 is out of range: the world has 2"),
    (lambda: mon.recv(ONE, -1), ValueError, "src=-1 is out of range"),
    (lambda: mon.send(ONE, 1 << 70), ValueError, "'dst' is out of range"),
    (lambda: mon.send(ONE, "1"), TypeError, "'dst' must be an integer, not str"),
    (lambda: mon.send(ONE), ValueError, "'dst' (or 'group_dst') must be given"),
    (lambda: mon.send(ONE, 1, group_dst=1), ValueError, "not both"),
    (lambda: mon.send([1.0], 1), TypeError, "must be a tensor or a NumPy or CuPy array, not list"),
    (lambda: mon.all_reduce(None), TypeError, "not NoneType"),
    (lambda: mon.send(), TypeError, "missing the argument 'tensor'"),
    (lambda: mon.send(ONE, 1, dest=1), TypeError, "unexpected keyword argument 'dest'"),
    (lambda: mon.send(ONE, 1, dst=1), TypeError, "multiple values"),
    (lambda: mon.send(ONE, 1, None, 0, None, 5), TypeError, "at most 5 positional"),
    (lambda: mon.send(ONE, 1, tag=-1), ValueError, "'tag' must be between 0 and"),
    (lambda: mon.send(ONE, 1, timeout="1"), TypeError, "seconds or a timedelta"),
    (lambda: mon.send(ONE, 1, timeout=float("nan")), ValueError, "zero or more"),
    (lambda: mon.send(ONE, 1, [0, 1]), TypeError, "'group' must be a ProcessGroup"),
    (lambda: mon.send(torch.ones(1, device="meta"), 1), ValueError, "device meta"),
    (lambda: mon.send(torch.eye(2).to_sparse(), 1), TypeError, "not a dense tensor"),
    (lambda: mon.send(freed(), 1), ValueError, "storage that was freed"),
    (lambda: mon.send(np.ones(1, ">f4"), 1), TypeError, "byte order"),
    (lambda: mon.send(np.array([None]), 1), TypeError, "dtype"),
    (lambda: mon.recv(read_only(), 1), ValueError, "read-only"),
    (lambda: mon.recv(ONE.expand(2), 1), ValueError, "share memory"),
    (lambda: mon.send_object((n for n in ()), 1), TypeError, "pickle"),
    (lambda: mon.all_reduce(ONE, "mean"), ValueError, "sum, avg, product"),
    (lambda: mon.all_reduce(ONE, 3), TypeError, "'op' must be"),
    (lambda: mon.all_reduce(ONE, "band"), TypeError, "'band' has no meaning for float32"),
    (lambda: mon.all_reduce(ONE.int(), "avg"), TypeError, "'avg' has no meaning for int32"),
    (lambda: mon.all_reduce(ONE.cfloat(), "max"), TypeError, "'max' has no meaning for complex64"),
    (lambda: mon.all_gather([ONE], ONE), ValueError, "each of the group's 2 rank(s), but has 1"),
    (lambda: mon.all_gather(ONE, ONE), TypeError, "must be a list of tensors"),
    (lambda: mon.all_gather([ONE, ONE.int()], ONE), ValueError, "has the dtype int32"),
    (lambda: mon.all_gather_into_tensor(torch.ones(3), ONE), ValueError, "must have 2 times the 1"),
    (lambda: mon.gather(ONE, [ONE, ONE], 1), ValueError, "only on the root"),
    (lambda: mon.scatter(ONE, [ONE, torch.ones(2)]), ValueError, "has 2 elements where"),
    (
        lambda: mon.all_to_all_single(torch.ones(3), torch.ones(3)),
        ValueError,
        "cannot share equally",
    ),
    (
        lambda: mon.all_to_all_single(torch.ones(2), torch.ones(2), [3, -1]),
        ValueError,
        "add up to the 2 rows",
    ),
    (lambda: mon.all_gather_object([None], 1), ValueError, "each of the 2 rank(s)"),
    (lambda: mon.P2POp(mon.send, ONE, 1), ValueError, "isend or"),
    (lambda: mon.new_group([]), ValueError, "empty"),
    (lambda: mon.new_group([0, 0]), ValueError, "twice"),
    (lambda: mon.new_group([0, 2]), ValueError, "rank 2 is out of range"),
    (lambda: mon.new_group([0.5]), TypeError, "list of integers"),
    (lambda: mon.destroy_group(None), ValueError, "shutdown"),
    (lambda: mon.device_mesh([[0], [1, 2]]), ValueError, "equal lengths"),
    (lambda: mon.device_mesh([1]), ValueError, "only its members"),
    (lambda: mon.device_mesh([0, 1], mesh_dim_names=["a", "b"]), ValueError, "1 different names"),
    (lambda: mon.distribute(lambda x: x), TypeError, "torch.nn.Module"),
    (
        lambda: mon.distribute(torch.nn.Linear(1, 1), device=[0, 1]),
        ValueError,
        "one process per device",
    ),
    (lambda: mon.no_sync(torch.nn.Linear(1, 1)).__enter__(), ValueError, "passed to distribute"),
    (lambda: mon.spawn(print, nprocs=0), ValueError, "at least 1"),
]


def test_wrong_arguments_raise_at_once_and_send_nothing(ranks):
    def body(rank):
        for call, kind, text in CASES if rank == 0 else []:
            with pytest.raises(kind, match=re.escape(text)):
                call()
        total = torch.ones(1)
        mon.all_reduce(total)
        return total.item(), mon.probe()

    assert ranks(2).run(body) == [(2, None)] * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: mon.send(ONE, 0),
        mon.barrier,
        mon.recv_object,
        mon.new_group,
        lambda: mon.distribute(torch.nn.Linear(1, 1)),
    ],
)
def test_a_call_before_init_says_so(call):
    with pytest.raises(mon.MeshError, match=r"call mesh\.init\(\) before"):
        call()
