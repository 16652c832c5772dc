"""A model with its weights: it plays episodes and scores tokens."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from envs.game import Game, Opponent
from envs.protocol import Env, Task
from models import lora
from models.backend import backend_of
from models.families import read_architecture
from models.huggingface import ModelFiles, load_params, open_files, scratch_files
from models.sharding import make_mesh, shardings
from models.stopwatch import count, measuring
from models.transformer import Params, Transformer
from rl.defaults import compute_type, make_layout, make_packer, within_positions
from rl.kernels import checked_body, checked_layout
from rl.run import hosts
from rl.settings import SCRATCH, Model, Settings
from rl.stages.failures import with_failures_last
from rl.update import passes
from rl.update.body import Body
from rl.update.fit import policy_sequences, split, token_counts
from rl.update.heads import TokenHead
from rl.update.network import Network
from sampling.chat.tokens import Chat
from sampling.decoding.distribution import Distribution
from sampling.episode import Episode
from sampling.sampler import Sampler
from sampling.settings import Forks, Request, Seats


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A pytree of weights, which knows the programs that run them. With LoRA, `params` are adapters on `base`."""

    files: ModelFiles = field(metadata={"static": True})
    sampler: Sampler = field(metadata={"static": True})
    body: Body = field(metadata={"static": True})
    params: Params
    base: Params | None

    @property
    def network(self) -> Network:
        """The policy as the update sees it, at the sampling temperature."""
        return Network(self.body, TokenHead(self.sampler.settings.temperature), self.params, self.base)

    def sample(
        self,
        env: Callable[[Task], Env | Game],
        tasks: Sequence[Task],
        samples: int = 1,
        *,
        seed: int,
        greedy: bool = False,
        forks: Forks | None = None,
        seats: "Mapping[str, Policy | Opponent] | None" = None,
    ) -> list[Episode]:
        """A group of `samples` episodes for each task, with their forks. Give each batch a `seed` of its own.

        In a game, `seats` gives each seat a policy of this model, or a function. A config's `reward_models`,
        `group_rewards` and `annotate` are not applied; `Trainer.sample` applies them.
        """
        roles, others = _seated(self, seats or {}, forks)
        requests = [
            Request(env, task, group, sample, (seed, "sample"), forks or Forks(), seats=roles)
            for group, task in enumerate(tasks)
            for sample in range(samples)
        ]
        episodes = play(self, requests, Distribution(0.0) if greedy else None, others=others)
        return with_failures_last(episodes)

    def logp(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """The log-probs of each episode's policy tokens under these weights, at the sampling temperature."""
        flat = passes.results(self.network, policy_sequences(episodes))
        return split(flat, token_counts(episodes))

    def copy(self) -> "Policy":
        """One whose `params` an update of this one leaves alone."""
        return dataclasses.replace(self, params=jax.tree.map(jnp.copy, self.params))

    def weights(self) -> Params:
        """The model's weights, with any adapters merged in."""
        return self.body.merge(self.base, self.params)


def _seated(
    policy: Policy, seats: Mapping[str, Policy | Opponent], forks: Forks | None
) -> tuple[Seats, dict[str, Policy]]:
    """Some seats as a config would give them, and the policies of those that have their own."""
    roles: dict[str, str | Opponent] = {}
    others = {}
    for name, player in seats.items():
        if not isinstance(player, Policy):
            if not callable(player):
                raise ValueError(f"seats[{name!r}] is {player!r:.60}; expected a policy or a function.")
            roles[name] = player
        elif player is policy:
            roles[name] = "policy"
        elif player.files == policy.files:
            roles[name], others[name] = "own", player
        else:
            raise ValueError(f"seats[{name!r}] is another model than this policy. Only their weights may differ.")
    if seats and (forks or "policy" not in roles.values()):
        raise ValueError("In a game this policy must be one of `seats`, and there can be no `forks`.")
    return roles, others


def weights_of(policies: Mapping[str, Policy]) -> dict[str, Params]:
    """What the sampler needs of some players."""
    return {player: policy.weights() for player, policy in policies.items()}


def open_model(model: Model) -> ModelFiles:
    """The files that the `model.*` keys name."""
    if model.name == SCRATCH:
        if model.tokenizer:
            raise ValueError("model.tokenizer cannot be set for model.name=scratch, whose tokens are model.words.")
        return scratch_files(model.layers, model.width, model.words)
    if (model.layers, model.width) != (Model.layers, Model.width):
        logging.getLogger(__name__).warning("model.layers and model.width are ignored unless model.name=scratch.")
    return open_files(model.name, model.tokenizer, model.revision)


def make_body(settings: Settings, config: dict, known: int, devices: Sequence | None = None) -> Body:
    """The update's view of a model's `config.json`, with no weights. Its attention is the XLA path."""
    mesh = make_mesh(**dataclasses.asdict(settings.mesh), devices=devices)
    backend = backend_of(mesh.devices.flat[0])
    dtype = jnp.dtype(compute_type(settings, backend))
    model = Transformer(read_architecture(config), mesh, known, backend, dtype, settings.model.remat)
    return Body(model, make_packer(settings, model), settings.model.lora_rank)


def checked_parts(settings: Settings, files: ModelFiles) -> tuple[Sampler, Body]:
    """All of a policy but its weights, with the attention kernels that pass the check at start-up."""
    settings = within_positions(settings, files.config)
    body = make_body(settings, files.config, len(files.tokenizer))
    if len(files.tokenizer) > body.model.architecture.vocabulary:
        raise ValueError(f"model.name: the tokenizer's {len(files.tokenizer)} ids outnumber the model's vocab_size.")
    chat, layout = Chat(files.tokenizer, files.end_ids, settings.template), make_layout(settings, body.model)
    sampler = Sampler(checked_layout(layout, settings.model.attention), chat)
    return sampler, checked_body(body, settings.model.attention, settings.sampling.max_context)


def load_policy(settings: Settings, files: ModelFiles | None = None) -> Policy:
    """The policy with the weights that `model.name` names, unless `files` are given."""
    files = files or open_model(settings.model)
    sampler, body = checked_parts(settings, files)
    weights = load_params(files, body.model, settings.seed)
    if not body.lora_rank:
        return Policy(files, sampler, body, weights, None)
    adapters = lora.initialise(weights, body.lora_rank, jax.random.key(settings.seed))
    return Policy(files, sampler, body, jax.device_put(jax.device_get(adapters), shardings(body.params)), weights)


def play(
    policy: Policy,
    requests: Sequence[Request],
    how: Distribution | None = None,
    interrupted: Callable[[], bool] = bool,
    others: Mapping[str, Policy] | None = None,
) -> list[Episode]:
    """Each host samples its share of the groups, and all hosts get all the episodes, in order."""
    return pooled(lambda: policy.sampler.sample(policy.weights(), requests, how, interrupted, weights_of(others or {})))


def pooled(sample: Callable[[], list[Episode]]) -> list[Episode]:
    """What every host samples, in order of group. Hosts wait for each other, so only the longest time counts."""

    def measured() -> tuple[list[Episode], dict[str, float]]:
        with measuring() as spent:
            return sample(), spent

    shares, spending = zip(*hosts.gather(measured), strict=True)
    for name in sorted({name for spent in spending for name in spent}):
        amounts = [spent.get(name, 0.0) for spent in spending]
        count(name, max(amounts) if name.startswith("time/") else sum(amounts))
    episodes = [episode for share in shares for episode in share]
    count("episodes", len({(episode.group, episode.sample, episode.branch) for episode in episodes}))
    return sorted(episodes, key=lambda episode: episode.group)
