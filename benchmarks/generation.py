"""Tokens per second of tensor-parallel generation, on mesh, on Gloo and in one process.

mesh run -n 2 benchmarks/generation.py
"""

import runpy
import time
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from tables import ROOT, number, table
from transformers import AutoTokenizer, GPT2LMHeadModel

import mesh as mon

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2"]
PROMPT, TOKENS, ROUNDS = "The fastest way to move a tensor is", 48, 7
ShardedGPT2 = runpy.run_path(ROOT / "examples/generate_tensor_parallel.py")["ShardedGPT2"]


def in_one_process(generate, threads):
    """Rank 0 does all the work, while the others sleep in the next barrier."""

    def run():
        if mon.get_rank() != 0:
            return None
        torch.set_num_threads(threads)
        tokens = generate()
        torch.set_num_threads(1)
        return tokens

    return run


def measure(name, gloo):
    rank, size = mon.get_rank(), mon.get_world_size()
    model = GPT2LMHeadModel.from_pretrained(name)
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT).input_ids

    def with_transformers():
        inputs = torch.tensor([prompt])
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
        return model.generate(inputs, **options)[0, len(prompt) :].tolist()

    def sharded(*arguments):
        return partial(ShardedGPT2(model, *arguments).generate, prompt, TOKENS)

    whole = sharded(0, 1, lambda tensor: None)
    contenders = {
        f"{size} ranks on mesh": sharded(rank, size, mon.all_reduce),
        f"{size} ranks on Gloo": sharded(rank, size, partial(dist.all_reduce, group=gloo)),
        f"one process, {size} threads": in_one_process(whole, size),
        "one process, 1 thread": in_one_process(whole, 1),
        f"transformers' `generate`, {size} threads": in_one_process(with_transformers, size),
    }
    expected, rates = with_transformers(), {title: [] for title in contenders}
    for _ in range(1 + ROUNDS):
        for title, generate in contenders.items():
            mon.barrier()
            time.sleep(0.05)  # The threads of the contender before may still be spinning.
            start = time.perf_counter()
            tokens = generate()
            rates[title].append(TOKENS / (time.perf_counter() - start))
            assert tokens == expected or (rank != 0 and tokens is None), title
    return {title: np.percentile(each[1:], [25, 50, 75]) for title, each in rates.items()}


def describe(rates, title):
    (low, median, high), ours = rates[title], next(iter(rates.values()))[1]
    return f"{number(median)} ±{(high - low) / 2 / median:.0%} ({ours / median:.2f})"


torch.set_num_threads(1)
mon.init()
gloo = dist.new_group(backend="gloo")
results = [measure(name, gloo) for name in MODELS]
if mon.get_rank() == 0:
    rows = [[title, *(describe(rates, title) for rates in results)] for title in results[0]]
    print(table(["tokens per second", *(name.split("/")[1] for name in MODELS)], rows))
