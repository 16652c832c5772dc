"""Plays an environment of `load_environment()` and a `Rubric`, as verifiers has them up to 0.3."""

import contextlib
import math
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from .verifiers_rows import row


class Classic:
    """verifiers runs each rollout and its rubric, against that episode's endpoint."""

    def __init__(self, env: Any, most_tasks: int | None) -> None:
        if env.rubric.has_group_rewards:
            raise ValueError("Its rubric scores whole groups, which cannot be done here. Use config.group_rewards.")
        parts = {"train": env.build_dataset(), "eval": env.build_eval_dataset()}
        if parts["train"] is None:
            raise ValueError("It has only an eval_dataset, and so nothing to train on.")
        self._env = env
        self._tasks = {name: _first(rows, most_tasks) for name, rows in parts.items()}
        self._halted: dict[str, bool] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[dict[str, Any]]:
        from openai import AsyncOpenAI

        # A request may wait for as long as an update takes.
        async with AsyncOpenAI(base_url="http://127.0.0.1", api_key="unset", timeout=None) as self._connections:
            yield {name: [_row(task) for task in tasks] for name, tasks in self._tasks.items()}

    async def play(self, part: str, index: int, base_url: str, api_key: str, model: str) -> dict[str, Any]:
        import verifiers as vf

        self._halted[model] = False
        try:
            client = self._client(base_url, api_key, model)
            state = await self._env.rollout(self._tasks[part][index], client, model, self._env.sampling_args)
        finally:
            del self._halted[model]
        try:
            if state.get("timed_out"):
                raise TimeoutError("The rollout overran the environment's timeout_seconds.")
            if isinstance(error := state.get("error"), vf.InfraError):
                raise ConnectionError("The environment's own service failed.") from error
            if error is not None:
                raise error
            await self._env.rubric.score_rollout(state)
        finally:
            await self._env.rubric.cleanup(state)
        return self._scores(state)

    async def halt(self, model: str) -> None:
        if model in self._halted:
            self._halted[model] = True

    def _client(self, base_url: str, api_key: str, model: str) -> Any:
        import verifiers as vf

        client = vf.OpenAIChatCompletionsClient(self._connections.with_options(base_url=base_url, api_key=api_key))
        ask = client.get_response

        async def get_response(*args: Any, **kwargs: Any) -> Any:
            """After this error, verifiers takes the rollout for a truncated one, and not for a failed one."""
            try:
                return await ask(*args, **kwargs)
            except vf.ModelError as error:
                if self._halted.get(model):
                    raise vf.OverlongPromptError from error
                raise

        client.get_response = get_response
        return client

    def _scores(self, state: Any) -> dict[str, Any]:
        """The rewards add up to verifiers' own. What the named ones do not explain is called `rubric`."""
        rubric, scores = self._env.rubric, state["metrics"] or {}
        names = rubric._get_reward_func_names()
        weighted = zip(names, rubric._get_reward_weights(), strict=True)
        uses = Counter(names)
        weights = {name: weight for name, weight in weighted if weight and uses[name] == 1 and name in scores}
        rewards = {name: weight * scores[name] for name, weight in weights.items()}
        if not math.isclose(total := sum(rewards.values()), state["reward"], abs_tol=1e-9):
            rewards["rubric"] = rewards.get("rubric", 0.0) + state["reward"] - total
        return {"rewards": rewards, "metrics": {name: float(scores[name]) for name in scores if name not in weights}}


def _first(dataset: Any, most: int | None) -> Any:
    if dataset is None:
        return []
    return dataset if most is None else dataset.select(range(min(most, len(dataset))))


def _row(task: dict[str, Any]) -> dict[str, Any]:
    content = [task.get(name) for name in ("prompt", "answer", "info")]
    return row(task["prompt"], task.get("answer"), content)
