"""The manual's `opposites`, as a `MultiTurnEnv` of verifiers 0.3."""

from itertools import product

import verifiers as vf
from datasets import Dataset

OPPOSITES = {"hot": "cold", "cold": "hot", "wet": "dry", "dry": "wet"}


class Asking(vf.MultiTurnEnv):
    async def env_response(self, messages, state):
        return [vf.UserMessage(content=state["info"]["words"][len(state["trajectory"])])]


async def right(completion, info):
    replies = [message["content"] for message in completion if message["role"] == "assistant"]
    return sum(reply == OPPOSITES[word] for word, reply in zip(info["words"], replies, strict=False)) / 3


def load_environment():
    rows = [{"question": words[0], "info": {"words": words}} for words in product(OPPOSITES, repeat=3)]
    rubric = vf.Rubric(funcs=[right])
    return Asking(dataset=Dataset.from_list(rows), system_prompt="Say the opposite.", rubric=rubric, max_turns=3)
