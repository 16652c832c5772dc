"""The usual source: the current weights play a step's tasks to the end."""

from collections.abc import Callable, Iterable, Sequence

from envs.protocol import Suite
from rl.policy import play
from rl.settings import Settings
from rl.sources.order import batch_places
from rl.state import State
from sampling.episode import Episode
from sampling.settings import Request


class Fresh:
    """The step decides the tasks and their randomness. A further `attempt` at a step has other ones.

    `choose` may give the places of the next step's tasks instead.
    """

    def __init__(
        self,
        settings: Settings,
        suite: Suite,
        interrupted: Callable[[], bool],
        choose: Callable[[State], list[int]] | None = None,
    ) -> None:
        self.settings, self.suite, self.interrupted, self._choose = settings, suite, interrupted, choose

    def __call__(self, state: State) -> tuple[State, list[Episode]]:
        return state, self.play(state, range(self.settings.batch.tasks))

    def play(self, state: State, groups: Iterable[int], attempt: int = 0) -> list[Episode]:
        """Some groups of the step that follows a state."""
        requests = self.requests(state.step + 1, groups, attempt, self._choose(state) if self._choose else ())
        return play(state.policy, requests, interrupted=self.interrupted, others=state.seats)

    def requests(self, step: int, groups: Iterable[int], attempt: int = 0, places: Sequence[int] = ()) -> list[Request]:
        """One for each episode of some groups."""
        settings, suite = self.settings, self.suite
        places = places or batch_places(len(suite.train), settings.seed, f"train {attempt}", step, settings.batch.tasks)
        draw = settings.seed, "train", step, attempt
        return [
            Request(suite.env, suite.train[places[group]], group, sample, draw, settings.forks, seats=settings.seats)
            for group in groups
            for sample in range(settings.batch.group)
        ]
