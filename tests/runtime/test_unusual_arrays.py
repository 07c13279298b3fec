"""Whatever is passed to mesh or to its backend gives the right answer or a clear error."""

import array
import ctypes
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support.actors import Runner, values
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import mesh as mon


class Tagged(torch.Tensor):
    pass


class OnlyDLPack:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


class Union(ctypes.Union):
    _fields_ = (("real", ctypes.c_float), ("parts", ctypes.c_char * 16))


def read_only(x):
    x = x.numpy()
    x.flags.writeable = False
    return x


def fake(x):
    with FakeTensorMode() as mode:
        return mode.from_tensor(x)


def freed(x):
    x = x.view(2, 2).t()
    x.untyped_storage().resize_(0)
    return x


def dtensor(x):
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(x, mon.device_mesh([0, 1]), [Shard(0)])


def unaligned(x):
    result = np.frombuffer(bytearray(17), "f4", offset=1)
    result[:] = x
    return result


USABLE = {
    "subclass": lambda x: x.as_subclass(Tagged),
    "parameter": torch.nn.Parameter,
    "inference": lambda x: torch.inference_mode()(torch.clone)(x),
    "copy on write": torch._lazy_clone,
    "in shared memory": torch.Tensor.share_memory_,
    "over numpy": lambda x: torch.from_numpy(x.numpy()),
    "negated": lambda x: torch._neg_view(-x),
    "interleaved strides": lambda x: torch.zeros(9).as_strided((2, 2), (3, 2)).copy_(x.view(2, 2)),
    "dlpack": lambda x: OnlyDLPack(x.numpy()),
    "old dlpack": lambda x: OldDLPack(x.numpy()),
    "unaligned": unaligned,
    "array": lambda x: array.array("f", x.tolist()),
    "ctypes": lambda x: (ctypes.c_float * 4)(*x.tolist()),
}
ONLY_READABLE = {
    "read-only": (read_only, "read-only"),
    "read-only dlpack": (lambda x: OnlyDLPack(read_only(x)), "read-only"),
    "windows": (lambda x: x[:3].unfold(0, 2, 1), "share memory"),
}
REFUSED = {
    "wrapper subclass": (lambda x: TwoTensor(x, x.clone()), "subclass"),
    "dtensor": (dtensor, "DTensor"),
    "fake": (fake, "subclass"),
    "jagged": (lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged), "subclass"),
    "nested": (lambda x: torch.nested.nested_tensor([x, x[:2]]), "dense"),
    "csr": (lambda x: x.view(2, 2).to_sparse_csr(), "dense"),
    "mkldnn": (torch.Tensor.to_mkldnn, "dense"),
    "zero": (lambda x: torch._efficientzerotensor(4), "dense"),
    "functional": (torch._to_functional_tensor, "functionalize"),
    "freed": (freed, "freed"),
    "masked": (lambda x: np.ma.masked_less(x.numpy(), 2), "masked"),
    "reversed dlpack": (lambda x: OnlyDLPack(x.numpy()[::-1]), "reversed"),
    "union": (lambda x: Union(), "dtype"),
    "dates": (lambda x: np.zeros(4, "M8[s]"), "dtype"),
}


def data(rank):
    return torch.arange(4.0) + 10 * rank


def as_list(value):
    value = value.inner if isinstance(value, OnlyDLPack) else value
    return value.flatten().tolist() if hasattr(value, "flatten") else list(value)


def test_unusual_arrays_are_read_and_written_correctly(ranks):
    def body(rank):
        for name, make in USABLE.items():
            # torch's dispatcher gives any backend only a copy of a negated view.
            suits_torch = isinstance(make(data(0)), torch.Tensor) and name != "negated"
            for api in (mon, dist) if suits_torch else (mon,):
                total, received = make(data(rank)), make(data(7))
                with torch.inference_mode(name == "inference"):
                    api.all_reduce(total)
                    work = api.irecv(received, 1 - rank)
                    api.send(make(data(rank)), 1 - rank)
                    work.wait()
                assert as_list(total) == (data(0) + data(1)).tolist(), name
                assert as_list(received) == data(1 - rank).tolist(), name
        for name, (make, text) in ONLY_READABLE.items():
            mon.sendrecv(make(data(rank)), 1 - rank, received := torch.zeros(4), 1 - rank)
            assert received.tolist() == as_list(make(data(1 - rank))), name
            with pytest.raises(ValueError, match=text):
                mon.all_reduce(make(data(rank)))

    ranks(2).run(body)


def test_what_has_no_plain_memory_is_refused(ranks):
    def body(rank):
        warnings.simplefilter("ignore")
        for make, text in REFUSED.values():
            for call in (mon.all_reduce, lambda x: mon.isend(x, 0), lambda x: mon.recv(x, 0)):
                with pytest.raises((TypeError, ValueError), match=text):
                    call(make(data(rank)))
        for name in ("csr", "mkldnn", "freed", "dtensor", "nested"):
            # torch's dispatcher may refuse it before the backend does.
            with pytest.raises((TypeError, ValueError, RuntimeError, AssertionError)):
                dist.all_reduce(REFUSED[name][0](data(rank)))
        for transform in (torch.func.vmap, torch.func.grad, torch.func.functionalize):
            with pytest.raises(TypeError, match="transform"):
                transform(mon.all_reduce)(data(rank))
        total = torch.ones(1)
        mon.all_reduce(total)
        return total.item(), mon.probe()

    assert ranks(2).run(body) == [(2, None)] * 2


def test_objects_keep_the_values_of_unusual_tensors_or_are_refused(ranks):
    def body(rank):
        warnings.simplefilter("ignore")
        for name in ("dtensor", "freed"):
            make, text = REFUSED[name]
            with pytest.raises((TypeError, ValueError), match=text):
                mon.all_gather_object([None] * 2, {"weights": [make(data(rank))]})
        both = [None] * 2
        mon.all_gather_object(both, [REFUSED[name][0](data(rank)) for name in ("csr", "masked")])
        return both[0][0].to_dense().tolist(), both[0][1].tolist()

    assert ranks(2).run(body) == [([[0, 1], [2, 3]], [None, None, 2, 3])] * 2


def test_actor_calls_keep_the_values_of_unusual_tensors_or_refuse_them(own_procs):
    actors = own_procs(2).spawn("runners", Runner)
    for name, make in USABLE.items():
        if isinstance(make(data(0)), torch.Tensor | np.ndarray):
            for result in values(actors.echo.call(make(data(1)))):
                assert as_list(result) == data(1).tolist(), name
    assert as_list(next(iter(values(actors.echo.call(REFUSED["zero"][0](0)))))) == [0] * 4
    pair = next(iter(values(actors.echo.call(TwoTensor(data(0), data(1))))))
    assert (pair.a.tolist(), pair.b.tolist()) == (data(0).tolist(), data(1).tolist())
    for name in ("freed", "functional", "mkldnn"):
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            actors.echo.call(REFUSED[name][0](data(0))).get(60)

    def return_dtensor(actor):
        mon.init()
        return dtensor(data(0))

    def pass_dtensor(actor, others):
        others.echo.call(torch.nn.Parameter(return_dtensor(actor)))

    for call in ((return_dtensor,), (pass_dtensor, actors)):
        with pytest.raises(mon.ActorError, match="a DTensor cannot be sent"):
            actors.run.call(*call).get(60)


def test_the_same_memory_twice_in_one_call(routed):
    def body(rank):
        other, size = 1 - rank, 100_000
        one, world = torch.zeros(2), dist.group.WORLD
        for call in (
            lambda: mon.all_gather([one] * 2, torch.ones(2)),
            lambda: dist.all_gather([one] * 2, torch.ones(2)),
            lambda: mon.all_to_all([one, one.numpy()], [torch.ones(2)] * 2),
            lambda: world.allreduce_coalesced([one, one[1:]]),
            lambda: mon.batch_isend_irecv([mon.P2POp(mon.irecv, one, other)] * 2),
        ):
            with pytest.raises(ValueError, match="share memory"):
                call()
        columns = torch.zeros(3, 2)
        mon.all_gather(columns.unbind(1), torch.full((3,), float(rank)))
        assert columns.tolist() == [[0, 1]] * 3

        swapped = torch.arange(size) + rank
        operations = [mon.P2POp(mon.irecv, swapped, other), mon.P2POp(mon.isend, swapped, other)]
        for work in mon.batch_isend_irecv(operations):
            work.wait()
        assert torch.equal(swapped, torch.arange(size) + other)
        mon.reduce_scatter(swapped, [swapped, swapped])
        assert torch.equal(swapped, 2 * torch.arange(size) + 1)

    routed(2).run(body)


VIEWS = st.tuples(st.tuples(st.integers(0, 7), st.integers(0, 7)), st.integers(0, 12))


@settings(max_examples=150)
@given(st.tuples(st.integers(1, 3), st.integers(1, 3)), VIEWS, VIEWS)
def test_outputs_are_refused_exactly_when_they_share_an_element(pool, shape, first, second):
    def body(rank):
        memory = torch.zeros(64)
        outputs = [memory.as_strided(shape, *view) for view in (first, second)]
        try:
            mon.all_gather(outputs, torch.full(shape, rank + 1.0))
        except ValueError:
            return None
        return [output.unique().tolist() for output in outputs]

    places = torch.cat([torch.arange(64).as_strided(shape, *view) for view in (first, second)])
    distinct = len(places.unique()) == places.numel()
    assert pool.run(2, {}, None, body) == [[[1], [2]] if distinct else None] * 2
