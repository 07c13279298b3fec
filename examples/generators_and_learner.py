"""Generators play a bandit with the latest policy, and a learner improves it by policy gradient.

Run it with: python examples/generators_and_learner.py
"""

import torch
from torch import nn

from mesh.actor import Actor, current_rank, endpoint, proc_mesh

ARMS = 4


def make_policy():
    return nn.Linear(ARMS, ARMS)


class Learner(Actor):
    def __init__(self):
        self.policy = make_policy()
        self.optimizer = torch.optim.SGD(self.policy.parameters(), lr=1.0)

    @endpoint
    def learn(self, states, actions, rewards):
        """Takes a step, and returns the new weights."""
        chosen = self.policy(states).log_softmax(1).gather(1, actions).squeeze(1)
        self.optimizer.zero_grad()
        (-(rewards - rewards.mean()) * chosen).mean().backward()
        self.optimizer.step()
        return self.policy.state_dict()


class Generator(Actor):
    def __init__(self, learner):
        torch.manual_seed(current_rank().rank)
        self.learner = learner
        self.policy = make_policy().requires_grad_(False)

    @endpoint
    async def play(self, rounds):
        """Returns the mean reward of the last round. The best arm is the state's largest entry."""
        for _ in range(rounds):
            states = torch.randn(256, ARMS)
            actions = self.policy(states).softmax(1).multinomial(1)
            rewards = (actions.squeeze(1) == states.argmax(1)).float()
            self.policy.load_state_dict(await self.learner.learn.call_one(states, actions, rewards))
        return rewards.mean().item()


with proc_mesh(workers=4) as procs:
    learner = procs.slice(workers=0).spawn("learner", Learner)
    generators = procs.slice(workers=slice(1, 4)).spawn("generators", Generator, learner)
    for rounds in (1, 20, 200):
        rewards = generators.play.call(rounds).get().values()
        print(f"after {rounds} more round(s): mean reward {sum(rewards) / len(rewards):.2f}")
