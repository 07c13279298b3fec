import pytest
import torch
from support import gpu
from support.actors import Runner

import mesh as mon
from mesh.actor import ActorError, current_rank


@gpu.available
@pytest.mark.parametrize("ipc", ["1", "0"])
def test_gpu_tensors_stay_on_gpus(own_procs, ipc):
    def check(self, item):
        assert item["w"].device == item["v"][0].device == mon.get_device() and item["c"].is_cpu
        return {"w": item["w"] * (current_rank().rank + 1)}

    def send(self, others):
        data = torch.arange(50_000.0).view(100, -1).to(mon.get_device())
        before = 0 if gpu.REAL else gpu.counter("bytes_through_host")
        for turn in range(4):
            if turn == 2 and not gpu.REAL:
                gpu.take_calls()
            future = others.run.call(check, {"w": data.t(), "v": [data[0]], "c": torch.ones(2)})
            results = [result["w"] for result in future.get().values()]
        assert gpu.REAL or gpu.counter("bytes_through_host") - before < 1000
        if not gpu.REAL:
            calls = gpu.take_calls()
            assert not {"cuMemFree", "cuIpcCloseMemHandle"} & set(calls)
            # A reply may find its buffer still lent to the one before, which then needs a second.
            assert calls.get("cuMemAlloc", 0) + calls.get("cuIpcOpenMemHandle", 0) <= 3
        assert all(result.device == data.device for result in results)
        return [torch.equal(r.cpu(), data.t().cpu() * (i + 1)) for i, r in enumerate(results)]

    procs = own_procs(2, {"SIM_GPUS": "0,1", "MESH_CUDA_IPC": ipc})
    others = procs.spawn("others", Runner, lambda self: gpu.install())
    others.initialized.get(60)
    sender = procs.slice(gpus=1).spawn("sender", Runner)
    assert sender.run.call_one(send, others).get(60) == [True, True]
    if not gpu.REAL and ipc == "1":
        with pytest.raises(ActorError, match="sees no GPU"):
            sender.run.call_one(lambda self: torch.ones(1, device=mon.get_device())).get(20)
