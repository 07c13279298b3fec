"""Teaches distilgpt2 to write kind film reviews, by reinforcement learning. Needs transformers.

    python examples/reinforce_gpt2.py           # on this host
    python examples/reinforce_gpt2.py --job     # on three hosts, which a ProcessJob pretends

Generators continue a prompt, and a sentiment classifier gives the reward. FSDP2 trainers learn from
that and publish their shards. The generators never wait for them: before each batch they take the
newest weights, if there are any.
"""

import argparse
import asyncio
import collections
import time
from contextlib import ExitStack

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging

import mesh as mon
from mesh.actor import Actor, concurrent_endpoint, current_rank, endpoint, this_host
from mesh.job import ProcessJob

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = ["The movie was", "This film is", "I thought the acting was", "The ending was"]
SAMPLES, NEW_TOKENS = 12, 8  # A batch has this many continuations of one prompt.


def load(kind, name):
    logging.disable_progress_bar()
    return kind.from_pretrained(name).eval()  # Dropout would change the probabilities.


def log_probs_of(tokens, logits):
    """The log-probability of each new token."""
    return logits.log_softmax(-1).gather(2, tokens[:, -NEW_TOKENS:, None]).squeeze(2)


class Batches(Actor):
    """Keeps the latest batches. If the trainers fall behind, the oldest are dropped."""

    def __init__(self):
        self.batches = collections.deque(maxlen=4)
        self.changed = asyncio.Condition()

    @concurrent_endpoint
    async def add(self, batch):
        async with self.changed:
            self.batches.append(batch)
            self.changed.notify()

    @concurrent_endpoint
    async def take(self):
        async with self.changed:
            await self.changed.wait_for(lambda: self.batches)
            return self.batches.pop()


class Generator(Actor):
    def __init__(self, store, batches):
        torch.manual_seed(current_rank().rank)
        self.store, self.batches = store, batches
        self.policy = load(AutoModelForCausalLM, POLICY)
        self.judge = load(AutoModelForSequenceClassification, JUDGE)
        self.tokenizer, self.judge_tokenizer = map(AutoTokenizer.from_pretrained, (POLICY, JUDGE))

    @endpoint
    def generate_until(self, last_version):
        """Returns the share of its time that went to weights, and a sample."""
        began, version, on_weights = time.perf_counter(), 0, 0.0
        while version < last_version:
            before = time.perf_counter()
            if self.store.version > version:
                version = self.store.pull(self.policy.state_dict())
            on_weights += time.perf_counter() - before
            batch = self.sample(PROMPTS[torch.randint(len(PROMPTS), ())])
            self.batches.add.broadcast(batch | {"version": version})
        return on_weights / (time.perf_counter() - began), self.tokenizer.decode(batch["tokens"][0])

    @torch.no_grad()
    def sample(self, prompt):
        output = self.policy.generate(
            **self.tokenizer([prompt] * SAMPLES, return_tensors="pt"),
            do_sample=True,
            top_k=0,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            pad_token_id=self.tokenizer.eos_token_id,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences
        texts = self.judge_tokenizer(
            self.tokenizer.batch_decode(tokens), padding=True, return_tensors="pt"
        )
        rewards = self.judge(texts.input_ids, texts.attention_mask).logits.softmax(-1)[:, 1]
        log_probs = log_probs_of(tokens, torch.stack(output.logits, 1))
        return {"tokens": tokens, "log_probs": log_probs, "rewards": rewards}


class Trainer(Actor):
    def __init__(self, store, batches):
        mon.init()
        self.store, self.batches = store, batches
        self.policy = load(AutoModelForCausalLM, POLICY)
        ranks = mon.device_mesh(list(range(mon.get_world_size())))
        for module in (*self.policy.transformer.h, self.policy):
            fully_shard(module, mesh=ranks)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=3e-5)
        self.version = 0

    @endpoint
    def step(self):
        """Returns the batch's mean reward, its age in versions, and the seconds of publish()."""
        batch = self.batches.take.call_one().get()
        tokens, rewards = batch["tokens"], batch["rewards"]
        logits = self.policy(tokens[:, :-1], use_cache=False, logits_to_keep=NEW_TOKENS).logits
        # Older weights have made the batch, so PPO's clipped ratio corrects for the difference.
        ratio = (log_probs_of(tokens, logits) - batch["log_probs"]).exp()
        advantage = (rewards - rewards.mean())[:, None]
        loss = -torch.min(ratio * advantage, ratio.clamp(0.5, 2) * advantage).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        age, before = self.version - batch["version"], time.perf_counter()
        self.version = self.store.publish(self.policy.state_dict())
        return rewards.mean().item(), age, time.perf_counter() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--job", action="store_true", help="use three pretended hosts")
    options = parser.parse_args()

    with ExitStack() as stack:
        if options.job:  # On a cluster, this is a SlurmJob or a RayJob.
            hosts = stack.enter_context(ProcessJob({"trainers": 2, "generators": 1})).state()
            places = (hosts.trainers, 1), (hosts.generators, 2)
        else:
            places = (this_host(), 2), (this_host(), 2)
        training, generating = (
            stack.enter_context(where.spawn_procs({"ranks": count})) for where, count in places
        )
        store = stack.enter_context(mon.WeightStore())
        batches = generating.flatten("ranks").slice(ranks=0).spawn("batches", Batches)
        trainers = training.spawn("trainers", Trainer, store, batches)
        generators = generating.spawn("generators", Generator, store, batches)
        for actors in (trainers, generators):
            actors.initialized.get()

        began, on_weights = time.perf_counter(), 0.0
        generated = generators.generate_until.call(options.steps)
        for step in range(1, options.steps + 1):
            reward, age, seconds = (
                torch.tensor(trainers.step.call().get().values()).mean(0).tolist()
            )
            on_weights += seconds
            print(f"step {step}: reward {reward:.2f}, from weights {age:.1f} versions old")
        elapsed = time.perf_counter() - began
        shares, samples = zip(*generated.get().values(), strict=True)
        print("samples:", *map(repr, samples))
        print(
            f"Of {elapsed:.0f} s, weights took {on_weights / elapsed:.1%} in the trainers and "
            f"{sum(shares) / len(shares):.1%} in the generators."
        )


if __name__ == "__main__":
    main()
