import sys

import pytest
import torch
from support.system import run

import mesh as mon

pytest.importorskip("lightning_utilities", reason="Lightning is not installed")


@pytest.mark.programs
def test_lightning_starts_the_ranks_and_matches_one_process(script, tmp_path):
    program = script("""
        import lightning, torch, mesh as mon

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                torch.manual_seed(mon.get_rank())
                self.ranks_at_first = mon.get_world_size()
                self.layer, self.unused = torch.nn.Linear(2, 1), torch.nn.Linear(1, 1)

            def training_step(self, batch):
                assert self.trainer.strategy.reduce(torch.tensor(4 * self.global_rank)) == 2
                return self.layer(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        module = Module()
        samples = torch.tensor([[step / 4 + rank] * 2 for step in range(4) for rank in range(2)])
        lightning.Trainer(
            strategy=mon.lightning.MeshStrategy(), accelerator="cpu", devices=2,
            max_epochs=1, accumulate_grad_batches=2,
            logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ).fit(module, mon.data_loader(samples, 1))
        result = module.layer.state_dict(), torch.distributed.get_backend()
        torch.save(result, f"{mon.get_rank()}.pt")
        mon.barrier()
    """)
    errors = run(sys.executable, program, cwd=tmp_path).stderr
    assert "get_world_size() answered 1" in errors and "`mesh run -n 2`" in errors

    torch.manual_seed(0)
    layer = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for steps in ((0, 1), (2, 3)):
        optimizer.zero_grad()
        layer(
            torch.tensor([[step / 4 + rank] * 2 for step in steps for rank in range(2)])
        ).square().mean().backward()
        optimizer.step()
    for rank in range(2):
        weights, backend = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(weights, layer.state_dict())
        assert backend == "mesh"


@pytest.mark.parametrize(
    "option",
    [
        {"ddp_comm_hook": print},
        {"ddp_comm_state": 1},
        {"ddp_comm_wrapper": print},
        {"model_averaging_period": 4},
        {"process_group_backend": "gloo"},
        {"find_unused_parameters": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_would_be_ignored_is_refused(option):
    with pytest.raises(TypeError, match=next(iter(option))):
        mon.lightning.MeshStrategy(**option)
