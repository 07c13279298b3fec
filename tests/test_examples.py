import re
import sys

import pytest
import torch
from support.system import EXAMPLES, MESH_RUN, run
from torch import nn

import mesh as mon


@pytest.mark.parametrize("size", [1, 3])
def test_ring(size):
    lines = run(*MESH_RUN, "-n", size, EXAMPLES / "ring.py").stdout.splitlines()
    senders = [(rank - 1) % size for rank in range(size)]
    assert sorted(lines) == [
        f"rank {r} of {size} got {[float(s)] * 4} from rank {s}" for r, s in enumerate(senders)
    ]


@pytest.mark.programs
def test_digits_ends_with_the_weights_of_one_process(tmp_path):
    from sklearn.datasets import load_digits

    output = run(
        *MESH_RUN, "-n", 2, EXAMPLES / "digits.py", "--save", tmp_path / "weights.pt"
    ).stdout
    assert float(re.search(r"digits: (.*)%", output)[1]) > 88

    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    global_batches = mon.data_loader(range(1500), 60, shuffle=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(10):
        for indices in global_batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(images[indices].float() / 16), labels[indices]
            ).backward()
            optimizer.step()
    torch.testing.assert_close(
        torch.load(tmp_path / "weights.pt"), model.state_dict(), rtol=0, atol=1e-4
    )


@pytest.mark.programs
def test_survivors_go_on_training():
    result = run(*MESH_RUN, "-n", 3, "--keep-going", EXAMPLES / "survivors.py", status=137)
    assert result.stdout.count("lost rank 2 in step 100") == 2
    errors = re.findall(r"the error (.*), among \[0, 1\]", result.stdout)
    assert len(errors) == 2 and errors[0] == errors[1] and float(errors[0]) < 1e-3


@pytest.mark.programs
def test_producers_are_held_back_by_their_trainers():
    result = run(*MESH_RUN, "-n", 4, EXAMPLES / "producers_and_trainers.py")
    assert result.stderr == "" and result.stdout.count("ends with the weights of step 200") == 2
    trainers = re.findall(
        r"loss (.*), last batch made with the weights of step (\d+)", result.stdout
    )
    # Left to run ahead, a producer would have made its last batch before any weights came back.
    assert [float(loss) < 1e-3 and int(step) >= 120 for loss, step in trainers] == [True, True]


@pytest.mark.parametrize(
    "launcher", [[*MESH_RUN, "-n", 2], [sys.executable]], ids=["two ranks", "one device"]
)
@pytest.mark.programs
def test_lightning_moco_learns_to_match_its_keys(launcher):
    losses = re.findall(r"loss (.*)", run(*launcher, EXAMPLES / "lightning_moco.py").stdout)
    assert len(losses) == 3 and float(losses[-1]) < 0.5  # Chance is log(32), about 3.5.


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("options", [[], ["--job"]], ids=["one host", "job"])
def test_reinforcement_learning_raises_the_reward(options):
    output = run(sys.executable, EXAMPLES / "reinforce_gpt2.py", *options, timeout=1100).stdout
    print(output)
    rewards = torch.tensor([float(found) for found in re.findall(r"reward (\S+),", output)])
    assert rewards[-8:].mean() > rewards[:4].mean() + 0.1, output
    assert "weights took" in output


@pytest.mark.programs
def test_tensor_parallel_generation_gives_the_text_of_transformers():
    from transformers import AutoTokenizer, GPT2LMHeadModel

    name, prompt = "distilbert/distilgpt2", "A tensor is"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = GPT2LMHeadModel.from_pretrained(name).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False
    )
    # Five ranks divide neither the heads nor the vocabulary evenly.
    example = [EXAMPLES / "generate_tensor_parallel.py", prompt, "--model", name, "--tokens", 12]
    output = run(*MESH_RUN, "-n", 5, *example, timeout=110).stdout
    assert output.startswith(tokenizer.decode(tokens[0]) + "\n")
