"""Generates text with GPT-2, whose weights are split among the ranks. Needs transformers.

    mesh run -n 2 examples/generate_tensor_parallel.py "The fastest way to move a tensor is"

Each rank holds some heads of each attention layer, a part of each MLP and a part of the vocabulary,
as in Megatron-LM. So each token takes two small all-reduces for each layer, and one to choose it.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel

import mesh as mon


class Block:
    """One rank's part of a transformer layer."""

    def __init__(self, layer, config, rank, size, all_reduce):
        def mine(tensor, dim):
            return tensor.detach().tensor_split(size, dim)[rank].contiguous()

        attention, mlp, self.head_width = layer.attn, layer.mlp, layer.attn.head_dim
        by_head = (3, config.n_head, self.head_width)
        self.qkv_weight = mine(attention.c_attn.weight.unflatten(1, by_head), 2).flatten(1)
        self.qkv_bias = mine(attention.c_attn.bias.unflatten(0, by_head), 1).flatten()
        self.out_weight = mine(attention.c_proj.weight.unflatten(0, by_head[1:]), 0).flatten(0, 1)
        self.up_weight, self.up_bias = mine(mlp.c_fc.weight, 1), mine(mlp.c_fc.bias, 0)
        self.down_weight = mine(mlp.c_proj.weight, 0)
        self.out_bias, self.down_bias = attention.c_proj.bias, mlp.c_proj.bias
        self.norms, self.all_reduce = (layer.ln_1, layer.ln_2), all_reduce
        heads = len(self.out_weight) // self.head_width
        self.cache = torch.empty(2, 1, heads, config.n_positions, self.head_width)

    def __call__(self, x, start):
        """`x` has a row for each token from position `start` on: the prompt, or one new token."""
        end = start + len(x)
        qkv = torch.addmm(self.qkv_bias, self.norms[0](x), self.qkv_weight)
        qkv = qkv.view(1, len(x), 3, -1, self.head_width).permute(2, 0, 3, 1, 4)
        self.cache[..., start:end, :] = qkv[1:]
        keys, values = self.cache[..., :end, :]
        attended = F.scaled_dot_product_attention(qkv[0], keys, values, is_causal=start == 0)
        self.all_reduce(part := attended[0].transpose(0, 1).flatten(1) @ self.out_weight)
        x = x + part + self.out_bias

        hidden = torch.addmm(self.up_bias, self.norms[1](x), self.up_weight)
        self.all_reduce(part := F.gelu(hidden, approximate="tanh") @ self.down_weight)
        return x + part + self.down_bias


class ShardedGPT2:
    """`all_reduce` sums a tensor over the `size` ranks, in place."""

    def __init__(self, model, rank, size, all_reduce):
        body, config = model.transformer, model.config
        if size > config.n_head:
            raise SystemExit(f"the model has {config.n_head} heads, too few for {size} ranks")
        self.rank, self.size, self.all_reduce = rank, size, all_reduce
        self.blocks = [Block(layer, config, rank, size, all_reduce) for layer in body.h]
        self.embeddings, self.positions, self.norm = body.wte.weight, body.wpe.weight, body.ln_f
        self.vocabulary = torch.arange(config.vocab_size).tensor_split(size)[rank]
        self.head = model.lm_head.weight.detach()[self.vocabulary].T.contiguous()

    @torch.inference_mode()
    def generate(self, prompt, count):
        """The `count` tokens that follow the prompt, each the most likely one."""
        tokens, start = list(prompt), 0
        for _ in range(count):
            x = self.embeddings[tokens[start:]] + self.positions[start : len(tokens)]
            for block in self.blocks:
                x = block(x, start)
            # Each rank enters the best token of its part of the vocabulary, with its logit.
            logit, index = (self.norm(x[-1:]) @ self.head)[0].max(0)
            best = torch.zeros(self.size, 2)
            best[self.rank, 0], best[self.rank, 1] = logit, self.vocabulary[index]
            self.all_reduce(best)
            start = len(tokens)
            tokens.append(int(best[best[:, 0].argmax(), 1]))
        return tokens[len(prompt) :]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="one of GPT-2's family")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    options = parser.parse_args()

    try:
        config = AutoConfig.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    if config.model_type != "gpt2":
        parser.error(f"{options.model} is a {config.model_type}, and not of GPT-2's family")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt, limit = tokenizer(options.prompt, verbose=False).input_ids, config.n_positions
    if not prompt or not 0 < options.tokens <= limit - len(prompt):
        parser.error(
            f"the prompt has {len(prompt)} tokens and --tokens is {options.tokens}; "
            f"each must be at least 1, and their sum at most {limit}"
        )

    mon.init()
    model = GPT2LMHeadModel.from_pretrained(options.model)
    sharded = ShardedGPT2(model, mon.get_rank(), mon.get_world_size(), mon.all_reduce)
    del model
    mon.barrier()
    start = time.perf_counter()
    tokens = sharded.generate(prompt, options.tokens)
    seconds = time.perf_counter() - start
    if mon.get_rank() == 0:
        print(options.prompt + tokenizer.decode(tokens))
        print(f"{len(tokens) / seconds:.1f} tokens per second")


if __name__ == "__main__":
    main()
