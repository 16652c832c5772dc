"""How a state learns: the loss, the optimisers and their rates, as the settings give them. It holds no weights."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from models.sharding import abstract, shardings
from models.stopwatch import Spent, Stopwatch, added
from models.transformer import Params
from rl.critic import start_critic, update_critic, with_critic_values
from rl.groups import Assign, largest_shape, target_assigner
from rl.policy import Policy
from rl.run.metrics import Metrics
from rl.seats import by_learner, for_each_player, with_snapshots
from rl.settings import Loss, Settings
from rl.sources.stale import spare_groups
from rl.state import Critic, Player, State, as_player, with_player
from rl.update import schedule
from rl.update.body import Body
from rl.update.heads import TokenHead, ValueHead
from rl.update.losses import PolicyLoss
from rl.update.network import abstract_network
from rl.update.optimizer import Optimizer, make_optimizer
from rl.update.policy import measure_policy, update_policy
from sampling.episode import Episode
from sampling.settings import SHARED

STALE_CAP = 2.0


@dataclass(frozen=True, eq=False)
class Learner:
    """`targets` gives what the critic should have predicted at each policy token."""

    settings: Settings
    loss: PolicyLoss
    optimizer: Optimizer
    critic_optimizer: Optimizer
    targets: Assign

    @classmethod
    def of(cls, settings: Settings, body: Body) -> "Learner":
        options, head = settings.optimizer, TokenHead(settings.sampling.temperature)
        shape = largest_shape(settings.batch.group, settings.forks, settings.sampling)
        return cls(
            settings,
            PolicyLoss.of(_with_lag_correction(settings)),
            make_optimizer(body, head, options, options.transform),
            make_optimizer(body, ValueHead(), options, settings.critic.transform),
            target_assigner(settings.credit, shape),
        )

    def start(self, policy: Policy) -> State:
        """Step 0, with new optimisers. The reference, the critic and the other players are copies of this policy."""
        shared = self._new_player(policy, policy.params)
        players = {name: Player(_copy(policy.params)) for name in self.settings.seats_played_by("frozen")}
        for name in self.settings.seats_played_by("own"):
            players[name] = self._new_player(policy, _copy(policy.params))
        shape = self.shapes["unfinished"]
        unfinished = None if shape is None else _put(np.full(shape.shape, -1, np.int32), shape)
        return State(0, policy, shared.optimizer, shared.reference, shared.critic, unfinished, players)

    @functools.cached_property
    def shapes(self) -> dict[str, Any]:
        """The shapes of a state's arrays, by what they are. A part that the run lacks is None."""
        body, has_critic = self.optimizer.body, self.settings.critic.level is not None
        critic = abstract_network(body, ValueHead()).params
        spare = spare_groups(self.settings)
        learning = Player(
            body.params,
            self.optimizer.shapes(),
            body.params if self.loss.reads("reference") else None,
            Critic(critic, self.critic_optimizer.shapes()) if has_critic else None,
        )
        players = dict.fromkeys(self.settings.seats_played_by("frozen"), Player(body.params))
        return vars(learning) | {
            "base": body.base,
            "unfinished": abstract(body.model.mesh, (spare,), jnp.int32) if spare else None,
            "players": players | dict.fromkeys(self.settings.seats_played_by("own"), learning),
        }

    def placed(self, state: State) -> State:
        """A state on its devices again, after `jax.device_get` or any other map that moved it."""
        if not isinstance(state.step, int):
            raise ValueError(f"The state's step is {state.step}. Set one with dataclasses.replace(state, step=N).")
        arrays = vars(state) | vars(state.policy)
        moved = {name: _put(arrays[name], shapes) for name, shapes in self.shapes.items()}
        policy = dataclasses.replace(state.policy, params=moved.pop("params"), base=moved.pop("base"))
        return dataclasses.replace(state, policy=policy, **moved)

    def with_values(self, state: State, episodes: Sequence[Episode]) -> tuple[list[Episode], Spent]:
        """The episodes, each with the values of its player's critic if there is one."""
        spent = Stopwatch()

        def valued(player: str, own: list[Episode]) -> list[Episode]:
            if (critic := as_player(state, player).critic) is None:
                return own
            own, cost = with_critic_values(critic, state.policy, str(self.settings.critic.level), own)
            spent.add(cost)
            return own

        return for_each_player(self.settings, episodes, valued), dict(spent)

    def update(
        self, state: State, episodes: Sequence[Episode], advantages: Sequence[np.ndarray]
    ) -> tuple[State, Metrics, Spent]:
        """The next step's state. The episodes must have their values. Each player learns from its own alone."""
        if len(episodes) != len(advantages):
            raise ValueError("Each episode needs one advantage for each of its policy tokens.")
        metrics: Metrics = {}
        spent: Spent = {}
        for player, places in by_learner(self.settings, episodes).items():
            batch = [episodes[place] for place in places], [advantages[place] for place in places]
            alone, own, cost = self._update_player(as_player(state, player), *batch)
            state, spent = with_player(state, player, alone), added(spent, cost)
            metrics |= own if player == SHARED else {f"seat/{player}/{name}": value for name, value in own.items()}
            metrics["nonfinite"] = max(metrics["nonfinite"], own["nonfinite"])
        return with_snapshots(self.settings, dataclasses.replace(state, step=state.step + 1)), metrics, spent

    def _new_player(self, policy: Policy, params: Params) -> Player:
        reference = _copy(params) if self.loss.reads("reference") else None
        critic = start_critic(policy, self.critic_optimizer) if self.settings.critic.level else None
        return Player(params, self.optimizer.start(params), reference, critic)

    def _update_player(
        self, state: State, episodes: Sequence[Episode], advantages: Sequence[np.ndarray]
    ) -> tuple[State, Metrics, Spent]:
        state, metrics, spent = self._update_policy(state, episodes, advantages)
        if state.critic is not None:
            critic, own, critic_spent = self._update_critic(state, state.critic, episodes)
            state, spent = dataclasses.replace(state, critic=critic), added(spent, critic_spent)
            metrics["nonfinite"] = max(metrics["nonfinite"], own.pop("nonfinite"))
            metrics |= {f"critic/{name}": value for name, value in own.items()}
        return state, metrics, spent

    def _update_policy(
        self, state: State, episodes: Sequence[Episode], advantages: Sequence[np.ndarray]
    ) -> tuple[State, Metrics, Spent]:
        settings, options = self.settings, self.settings.optimizer
        waiting = settings.critic.warmup_steps if settings.critic.level else 0
        if state.step < waiting:
            return state, *measure_policy(self.loss, state, episodes)
        rate = schedule.factor(settings, state.step, waiting) * (1 if options.transform else options.learning_rate)
        state, metrics, spent = update_policy(settings, self.loss, self.optimizer, state, episodes, advantages, rate)
        return state, metrics if options.transform else metrics | {"learning_rate": rate}, spent

    def _update_critic(
        self, state: State, critic: Critic, episodes: Sequence[Episode]
    ) -> tuple[Critic, Metrics, Spent]:
        settings, options = self.settings, self.settings.critic
        peak = settings.optimizer.learning_rate if options.learning_rate is None else options.learning_rate
        rate = schedule.factor(settings, state.step) * (1 if options.transform else peak)
        valid = [episode for episode in episodes if episode.valid and not episode.probe]
        return update_critic(settings, self.critic_optimizer, critic, state.policy, valid, self.targets(valid), rate)


def _with_lag_correction(settings: Settings) -> Loss:
    """Tokens that older weights sampled are weighted as any mismatch with the sampler is."""
    if settings.sampling.staleness and settings.loss.mismatch_cap is None:
        return dataclasses.replace(settings.loss, mismatch_cap=STALE_CAP)
    return settings.loss


def _copy(params: Params) -> Params:
    return jax.tree.map(jnp.copy, params)


def _put(arrays: Any, shapes: Any) -> Any:
    return None if shapes is None else jax.device_put(arrays, shardings(shapes))
