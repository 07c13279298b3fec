import sys

import torch
from common import report
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1))
samples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 6))]
arguments = TrainingArguments(
    sys.argv[1], per_device_train_batch_size=2, num_train_epochs=1, logging_steps=1, use_cpu=True
)
trainer = Trainer(model, arguments, train_dataset=samples, eval_dataset=samples)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
report([*losses, trainer.evaluate()["eval_loss"]])
