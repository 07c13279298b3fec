"""Fine-tunes distilgpt2 on a text file. Needs transformers and tqdm.

    mesh run -n 2 examples/finetune_gpt2.py book.txt --checkpoint run.pt

Run it again with the same checkpoint, and it goes on where that was saved. It also goes on when a
rank or a host dies, and takes new ones in. Run this on each host:

    mesh run -n 2 --nnodes 1:4 --master-addr first-host examples/finetune_gpt2.py book.txt
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import mesh as mon

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
sizes = parser.add_mutually_exclusive_group()
sizes.add_argument("--global-batch-size", type=int, default=4, help="of all ranks together")
sizes.add_argument("--batch-size", type=int, help="per rank; the losses then depend on the ranks")
parser.add_argument("--context", type=int, default=64, help="tokens per sample")
parser.add_argument("--checkpoint", type=Path)
parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
parser.add_argument("--losses", type=Path, metavar="FILE", help="write each step's loss, as JSON")
parser.add_argument("--ddp", action="store_true", help="use DDP on Gloo, to compare")
options = parser.parse_args()


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 or UTF-16 text: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


text = read_text(options.text)
mon.init()

tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
samples = torch.tensor(tokens[: len(tokens) // options.context * options.context]).view(
    -1, options.context
)
if len(samples) < mon.get_world_size():
    raise SystemExit(f"{options.text} has {len(tokens)} tokens; each rank needs {options.context}")
model = AutoModelForCausalLM.from_pretrained(options.model)
if options.batch_size:
    loader = mon.data_loader(samples, options.batch_size, shuffle=True)
    model.train()
else:
    loader = mon.data_loader(samples, global_batch_size=options.global_batch_size, shuffle=True)
    model.eval()  # Dropout's masks would depend on how the ranks share a batch.
if options.ddp:
    trained = torch.nn.parallel.DistributedDataParallel(
        model, process_group=dist.new_group(backend="gloo")
    )
else:
    trained = mon.distribute(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)


class Losses(list[float]):
    def state_dict(self) -> list[float]:
        return list(self)

    def load_state_dict(self, state: list[float]) -> None:
        self[:] = state


losses = Losses()
parts = {"model": model, "optimizer": optimizer, "loader": loader, "losses": losses}
if options.checkpoint and options.checkpoint.exists():
    saved = torch.load(options.checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])


def save(path: Path) -> None:
    # Renamed into place, so that a crash cannot leave half a checkpoint.
    partial = path.with_name(path.name + ".partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(path)


def train() -> None:
    rank, ranks = mon.get_rank(), mon.get_world_size()
    with tqdm(
        desc=f"{ranks} rank(s)", total=options.steps, initial=len(losses), disable=rank != 0
    ) as progress:
        while len(losses) < options.steps:
            for batch in loader:
                torch.manual_seed(len(losses) * ranks + rank)  # For resumable dropout.
                # The model cannot take an empty batch, whose weight is zero.
                batch = batch if len(batch) else samples[:1]
                loss = trained(batch, labels=batch).loss * loader.weight
                optimizer.zero_grad()
                loss.backward()
                mon.all_reduce(loss := loss.detach(), "avg")
                optimizer.step()
                losses.append(loss.item())
                progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
                progress.update()
                done = len(losses) == options.steps
                is_due = done or len(losses) % options.save_every == 0
                if rank == 0 and options.checkpoint and is_due:
                    save(options.checkpoint)
                if done:
                    break


if options.ddp:
    train()
else:
    mon.elastic(train, *parts.values())

if mon.get_rank() == 0 and options.losses:
    options.losses.write_text(json.dumps(losses))
