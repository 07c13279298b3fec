"""Fine-tunes distilgpt2 on a text file. Needs transformers and tqdm.

    mesh run -n 2 examples/finetune_gpt2.py book.txt --checkpoint run.pt

Run it again with the same checkpoint, and it goes on where that was saved.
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
parser.add_argument("--batch-size", type=int, default=2, help="per rank")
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
rank = mon.get_rank()

tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
samples = torch.tensor(tokens[: len(tokens) // options.context * options.context]).view(
    -1, options.context
)
if len(samples) < mon.get_world_size():
    raise SystemExit(f"{options.text} has {len(tokens)} tokens; each rank needs {options.context}")
loader = mon.data_loader(samples, options.batch_size, shuffle=True)

model = AutoModelForCausalLM.from_pretrained(options.model).train()
if options.ddp:
    trained = torch.nn.parallel.DistributedDataParallel(
        model, process_group=dist.new_group(backend="gloo")
    )
else:
    trained = mon.distribute(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

losses: list[float] = []
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if options.checkpoint and options.checkpoint.exists():
    saved = torch.load(options.checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    losses = saved["losses"]


def save(path: Path) -> None:
    # Renamed into place, so that a crash cannot leave half a checkpoint.
    partial = path.with_name(path.name + ".partial")
    torch.save(
        {"losses": losses} | {name: part.state_dict() for name, part in parts.items()}, partial
    )
    partial.replace(path)


with tqdm(total=options.steps, initial=len(losses), disable=rank != 0) as progress:
    while len(losses) < options.steps:
        for batch in loader:
            torch.manual_seed(len(losses) * mon.get_world_size() + rank)  # For resumable dropout.
            loss = trained(batch, labels=batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            mon.all_reduce(loss := loss.detach(), "avg")
            losses.append(loss.item())
            progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
            progress.update()
            done = len(losses) == options.steps
            if rank == 0 and options.checkpoint and (done or len(losses) % options.save_every == 0):
                save(options.checkpoint)
            if done:
                break

if rank == 0 and options.losses:
    options.losses.write_text(json.dumps(losses))
