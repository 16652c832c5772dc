"""Orbax checkpoints: written in the background, atomic, checked when read, and restored onto the caller's mesh.

A checkpoint holds a state as named parts, each a plain dictionary of arrays, so the stored form depends on no class.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import re
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from models.transformer import Transformer, abstract_params
from models.weights import checksum, place_weights
from rl import hosts
from rl.state import Critic, Player, State, free
from rl.storage.evaluations import best_checkpoint, best_steps
from rl.storage.migration import migrated_memory
from rl.storage.workdir import FORMAT, check_format, is_remote, replace, retried
from rl.update.optimizer import RateControl
from sampling.settings import SHARED

Parts = Mapping[str, Any]
MEMORIES = {"credit_memory": "memory", "curriculum": "curriculum"}
"""Maps the parts that are kept on the host to their fields of `State`. At step 0 they are new, and are not read."""
FROZEN = "frozen"
"""The part that holds the weights under adapters, in the compute type and with their projections fused."""
RATE_CONTROL = "rate_control"
"""How the name of a player's part for the step limit ends. It is on the host, and a checkpoint may lack it."""
DAMAGE = re.compile(r"\b(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE)\b|Zstd|ZSTD|was not found in the checkpoint")
"""How TensorStore and Orbax report stored data that is garbled, missing or cut short."""
COMMITTED = "commit_success.txt"
"""In a bucket, where no folder can be renamed at once, Orbax knows a whole checkpoint by this object."""

# Orbax logs a failure with its traceback in each of its threads, and then raises it.
logging.getLogger("absl").addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))


def to_parts(state: State, with_base: bool, for_training: bool = True) -> dict[str, Any]:
    """Converts a state to a checkpoint's parts, by name. Parts that the state lacks are left out.

    Args:
        with_base: Whether to include the frozen weights under the adapters.
        for_training: Whether to include what only further training needs, such as the optimiser's state.
    """
    parts: dict[str, Any] = {FROZEN: state.policy.base if with_base else None}
    parts["unfinished"] = state.unfinished if for_training else None
    for name, field in MEMORIES.items():
        parts[name] = {str(n): np.asarray(leaf) for n, leaf in enumerate(jax.tree.leaves(getattr(state, field)))}
    for name, player in state.players.items():
        prefix = prefix_of(name)
        parts |= {f"{prefix}params": player.policy.params, f"{prefix}reference": player.reference}
        if player.critic is not None:
            parts |= critic_parts(player.critic, f"{prefix}critic", for_training)
        if player.optimizer is not None and for_training:
            parts |= _optimizer_part(prefix, player.optimizer)
        if player.rate_control is not None and for_training:
            parts[prefix + RATE_CONTROL] = {"values": np.array(player.rate_control, np.float32)}
    return {name: part for name, part in parts.items() if jax.tree.leaves(part)}


def from_parts(like: State, step: int, parts: Parts) -> State:
    """Builds the state at `step` from a checkpoint's parts. Whatever they leave out stays as in `like`."""
    base = parts.get(FROZEN, like.policy.base)

    def restored(prefix: str, player: Player) -> Player:
        control = parts.get(prefix + RATE_CONTROL)
        return Player(
            dataclasses.replace(player.policy, params=parts[f"{prefix}params"], base=base),
            player.optimizer and _optimizer_from(prefix, player.optimizer, parts),
            parts.get(f"{prefix}reference"),
            player.critic and critic_from_parts(player.critic, f"{prefix}critic", parts),
            RateControl(*control["values"].tolist()) if control else player.rate_control,
        )

    players = {name: restored(prefix_of(name), player) for name, player in like.players.items()}
    memories = {field: _numbered_from(getattr(like, field), parts.get(name, {})) for name, field in MEMORIES.items()}
    return State(step, players, parts.get("unfinished", like.unfinished), **memories)


def critic_parts(critic: Critic, name: str, for_training: bool = True) -> dict[str, Any]:
    """Converts a critic, or any model with a scalar head, to parts whose names begin with `name`."""
    return {name: critic.params} | (_optimizer_part(f"{name}_", critic.optimizer) if for_training else {})


def critic_from_parts(like: Critic, name: str, parts: Parts) -> Critic:
    """Builds a critic from the parts that `critic_parts` gave."""
    return Critic(parts[name], _optimizer_from(f"{name}_", like.optimizer, parts))


def prefix_of(player: str) -> str:
    """Returns how the names of a player's parts begin."""
    return "" if player == SHARED else f"seat-{player}-"


def _optimizer_name(prefix: str, state: Any) -> str:
    """Names an optimiser's part. The name has a hash of its state's layout, so that no other kind can load it."""
    if "adam" in state:
        return f"{prefix}adam"
    leaves = jax.tree.leaves_with_path(state["transform"])
    layout = [(jax.tree_util.keystr(path), leaf.shape, str(leaf.dtype)) for path, leaf in leaves]
    return f"{prefix}transform_{zlib.crc32(repr(layout).encode()):08x}"


def _optimizer_part(prefix: str, state: Any) -> dict[str, Any]:
    if "adam" in state:
        return {_optimizer_name(prefix, state): state["adam"][0]._asdict()}
    # optax.inject_hyperparams keeps the rate in its state, and the config's must win over a stored one.
    numbered = enumerate(jax.tree.leaves_with_path(state))
    kept = {str(n): x for n, (path, x) in numbered if x.size and ".hyperparams[" not in jax.tree_util.keystr(path)}
    plain = {number: jax.random.key_data(x) if _is_key(x) else x for number, x in kept.items()}
    return {_optimizer_name(prefix, state): plain} if plain else {}


def _optimizer_from(prefix: str, like: Any, parts: Parts) -> Any:
    stored = parts.get(_optimizer_name(prefix, like))
    if stored is None:
        return like
    if "adam" in like:
        leaves = jax.tree.leaves((stored["count"], stored["mu"], stored["nu"]))
        return jax.tree.unflatten(jax.tree.structure(like), leaves)
    return _numbered_from(like, stored)


def _numbered_from(like: Any, stored: Parts) -> Any:
    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, [_like(leaf, stored.get(str(n))) for n, leaf in enumerate(leaves)])


def _like(leaf: jax.Array, stored: jax.Array | None) -> jax.Array:
    if stored is None:
        return leaf
    return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else stored


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


class Checkpoints(contextlib.AbstractContextManager):
    """The `checkpoints/` folder of a workdir. All hosts must use it together.

    It keeps the best steps, and the newest `keep` of those that were not saved only for being best. An old step is
    deleted only after a newer one is complete. Orbax's own manager is not used, since a kill while that deletes a step
    leaves the step listed but torn.
    """

    def __init__(self, workdir: epath.Path, keep: int, with_base: bool = False) -> None:
        self.folder, self._keep, self._with_base = workdir / "checkpoints", keep, with_base
        hosts.on_first(lambda: _delete_unfinished(self.folder))
        self._steps = set(hosts.on_first(lambda: saved_steps(workdir)))
        self._best, self._only_for_best, self._before_a_fall = set[int](), set[int](), set[int]()
        self._checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._background, self._pending = ThreadPoolExecutor(1), list[Future]()

    def save(self, state: State) -> None:
        """Starts to save a step, unless it is saved already. Raises if the save before it failed."""
        self._only_for_best.discard(state.step)
        self.save_parts(state.step, to_parts(state, self._with_base))

    def keep_best(self, evaluations: Sequence[Mapping[str, Any]], step: int) -> None:
        """Protects the best step under each design from deletion, among the saved steps and `step`."""
        self._best = hosts.on_first(lambda: best_steps(evaluations, {*self._steps, step}))

    def keep_one_before(self, evaluations: Sequence[Mapping[str, Any]], step: int) -> int | None:
        """Protects the checkpoint from which to go on if `step` is ruined, and returns its step, if any.

        That is the best one before it, or the newest if that came after every evaluation.
        """
        earlier = {saved for saved in self._steps if saved < step}
        best = hosts.on_first(lambda: best_steps(evaluations, earlier))
        last_evaluated = max((row["step"] for row in evaluations if row["step"] < step), default=-1)
        chosen = max(best | {saved for saved in earlier if saved > last_evaluated} or earlier, default=None)
        self._before_a_fall = earlier & {chosen}
        return chosen

    def save_if_best(self, state: State) -> None:
        """Saves a step that `keep_best` found to be the best. It is kept only while it stays the best."""
        if state.step in self._best and state.step not in self._steps:
            self._only_for_best.add(state.step)
            self.save_parts(state.step, to_parts(state, self._with_base))

    def save_parts(self, step: int, arrays: dict[str, Any]) -> None:
        """Starts to save any parts as a step, and deletes the steps that are no longer kept once that is done."""
        if step in self._steps:
            return
        about = {"format": FORMAT, "checksums": {name: checksum(part) for name, part in arrays.items()}}
        items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), about=ocp.args.JsonSave(about))
        self.wait()
        with self._saving():
            self._checkpointer.save(self.folder / str(step), args=items, force=True)
        newest = sorted({*self._steps, step} - self._only_for_best)[-self._keep :]
        old = self._steps - self._best - self._before_a_fall - set(newest)
        self._steps = {*self._steps, step} - old
        self._pending.append(self._background.submit(self._finish, old))

    def resume(self, state: State) -> State | None:
        """Restores the newest sound checkpoint in place of `state`, or returns None if there are none.

        Newer checkpoints that are damaged are set aside.
        """
        found = self.resume_parts(to_parts(state, self._with_base), state.policy.backbone.model)
        return found and from_parts(state, *found)

    def resume_parts(self, parts: dict[str, Any], model: Transformer) -> tuple[int, dict[str, Any]] | None:
        """Resumes as `resume` does, for any parts. Returns the step and its arrays, and frees those in `parts`."""
        if not self._steps:
            return None
        newest, found = _read_in_place_of(self.folder.parent, parts, model)
        damaged = {step for step in self._steps if step > newest}
        for step in sorted(damaged):
            hosts.on_first(functools.partial(_set_aside, self.folder / str(step)))
        self._steps -= damaged
        return newest, found

    def wait(self) -> None:
        """Waits for the save in progress."""
        while self._pending:
            self._pending.pop().result()

    def __exit__(self, *error: object) -> None:
        with contextlib.closing(self._checkpointer), self._background:
            self.wait()

    def _finish(self, old: Collection[int]) -> None:
        with self._saving():
            self._checkpointer.wait_until_finished()
        for path in [self.folder / str(step) for step in sorted(old) if jax.process_index() == 0]:
            retried(f"Deleting {path}", functools.partial(delete, path))

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Turns any error into an `OSError`. TensorStore reports a full disk as a `ValueError`, like bad input."""
        try:
            yield
        except Exception as error:
            message = f"A checkpoint was not saved in {self.folder}, and the earlier ones stand: {_in_brief(error)}."
            raise OSError(message) from error


def delete(path: epath.Path) -> None:
    """Deletes a step's folder, if it is there. It is first marked as unfinished, so a kill leaves no torn step."""
    if is_remote(path):
        (path / COMMITTED).unlink(missing_ok=True)
    elif path.exists():
        path = path.rename(path.with_name(path.name + ocp.utils.TMP_DIR_SUFFIX))
    path.rmtree(missing_ok=True)


def _delete_unfinished(folder: epath.Path) -> None:
    """Deletes what a kill left of a step that was being saved or deleted."""
    for path in list(folder.glob("*")):
        if path.name.partition(".")[0].isdecimal() and ocp.utils.is_tmp_checkpoint(path):
            path.rmtree(missing_ok=True)


def _set_aside(path: epath.Path) -> None:
    """Renames a damaged step. In a bucket it stays listed until all else has moved, so a kill only splits it in two."""
    aside = path.with_name(f"damaged-{path.name}-at-{time.time_ns()}x")
    if not is_remote(path):
        path.rename(aside)
        return
    replace(aside / COMMITTED, (path / COMMITTED).read_bytes())
    for part in [part for part in path.iterdir() if part.name != COMMITTED]:
        part.rename(aside / part.name)
    (path / COMMITTED).unlink()


class Damaged(Exception):
    """A checkpoint's files are missing, or do not hold what was saved."""


def saved_steps(workdir: epath.Path) -> list[int]:
    """Lists the steps whose checkpoints are complete."""
    folder = workdir / "checkpoints"
    return ocp.utils.checkpoint_steps(folder) if folder.exists() else []


def chosen_step(workdir: epath.Path, step: int | str) -> int:
    """Returns the step of a saved checkpoint, given its number or "best". Refuses a step that is not there."""
    saved = sorted(saved_steps(workdir))
    if str(step).lower() == "best":
        if (best := best_checkpoint(workdir, saved)) is None:
            raise ValueError(f"No checkpoint of {workdir} has been evaluated, so none is best. It has {saved}.")
        return best.step
    if str(step) not in map(str, saved):
        raise ValueError(f"{workdir} has no checkpoint of step {step!r}; expected 'best' or one of {saved}.")
    return int(step)


def read(
    workdir: epath.Path, like: dict[str, Any], model: Transformer, wanted: int | str | None = None
) -> tuple[int, dict[str, Any]]:
    """Reads some parts of the `wanted` checkpoint, or else of the newest sound one.

    A step is passed over only when two reads both find it damaged. Any other error is raised.

    Args:
        like: The shapes and shardings of the parts to read, by name.

    Returns:
        The step, and those parts.
    """
    folder, failures = workdir / "checkpoints", []
    for step in sorted(saved_steps(workdir), reverse=True) if wanted is None else [chosen_step(workdir, wanted)]:
        with contextlib.suppress(Damaged):
            return step, _read_step(folder / str(step), like, model)
        try:
            return step, _read_step(folder / str(step), like, model)
        except Damaged as damage:
            failures.append(f"{folder / str(step)} cannot be read: {damage}.")
            logging.getLogger(__name__).warning(failures[-1])
    raise ValueError(failures[0] if failures else f"{workdir} holds no checkpoint.")


def _read_step(path: epath.Path, like: dict[str, Any], model: Transformer) -> dict[str, Any]:
    like = {name: part for name, part in like.items() if name not in MEMORIES or path.name != "0"}
    about = _read_item(path, "about", ocp.args.JsonRestore())
    check_format(about, path)
    like = {name: part for name, part in like.items() if name in about["checksums"] or not name.endswith(RATE_CONTROL)}
    if FROZEN in like and "base" in about["checksums"]:  # That part has the same weights in the form of `params`.
        others = {name: part for name, part in like.items() if name != FROZEN}
        arrays = _read_step(path, others | {"base": abstract_params(model)}, model)
        (_, frozen), _ = place_weights(model, arrays.pop("base").items())
        return arrays | {FROZEN: frozen}
    if missing := sorted(like.keys() - about["checksums"].keys()):
        raise ValueError(
            f"{path} holds {', '.join(about['checksums'])}, and this config needs {missing[0]}. For another kind of "
            "optimiser, loss or seat, choose a new --workdir, and start it from this one with model.init."
        )
    stored = like | _stored_memories(path, like.keys() & MEMORIES.keys())
    wanted = ocp.args.PyTreeRestore(stored, ocp.checkpoint_utils.construct_restore_args(stored), partial_restore=True)
    arrays = _read_item(path, "arrays", wanted)
    if any(checksum(part) != about["checksums"][name] for name, part in arrays.items()):
        raise Damaged("its checksum is wrong")
    for name in like.keys() & MEMORIES.keys():
        in_order = [np.asarray(arrays[name][number]) for number in sorted(arrays[name], key=int)]
        arrays[name] = {str(number): array for number, array in enumerate(migrated_memory(in_order))}
        if jax.tree.map(jnp.shape, like[name]) != jax.tree.map(jnp.shape, arrays[name]):
            raise ValueError(f"The {name} in {path} has other shapes than this config's. Choose a new --workdir.")
    return arrays


def _stored_memories(path: epath.Path, names: Collection[str]) -> dict[str, Any]:
    """Returns zeros in the stored shapes of some `MEMORIES`, whose layout may be an earlier release's."""
    if not names:
        return {}
    with _reading(path):
        stored = ocp.PyTreeCheckpointHandler().metadata(path / "arrays")
        return {name: {key: np.zeros(own.shape, own.dtype) for key, own in stored[name].items()} for name in names}


def _read_item(path: epath.Path, name: str, wanted: Any) -> Any:
    with _reading(path):
        reader = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        return reader.restore(path, ocp.args.Composite(**{name: wanted}))[name]


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    """Turns an error in reading a checkpoint into `Damaged` if its files are at fault, and else into an `OSError`."""
    try:
        yield
    except Exception as error:
        if _shows_damage(_root_cause(error)):
            raise Damaged(_in_brief(error)) from error
        raise OSError(
            f"{path} could not be read, and is left as it is: {_in_brief(error)}. The same command tries again."
        ) from error


def _in_brief(error: BaseException) -> str:
    """Shortens the text of an error's root cause. TensorStore's has its status first, and its details last."""
    text = re.split(r" \[[\w ]+='", str(_root_cause(error)).strip())[0]
    return repr(text if len(text) <= 200 else f"{text[:80]}...{text[-120:]}")


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _shows_damage(error: BaseException) -> bool:
    missing_or_garbled = isinstance(error, FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError)
    return missing_or_garbled or bool(DAMAGE.search(str(error)))


def restore(
    workdir: epath.Path, state: State, with_base: bool = False, for_training: bool = True, step: int | str | None = None
) -> State:
    """Reads a checkpoint as a state with the shardings of `state`, whose own arrays are freed to make room.

    `with_base` and `for_training` are as in `to_parts`, and `step` is as `wanted` in `read`.
    """
    parts = to_parts(state, with_base, for_training)
    return from_parts(state, *_read_in_place_of(workdir, parts, state.policy.backbone.model, step))


def _read_in_place_of(
    workdir: epath.Path, parts: dict[str, Any], model: Transformer, step: int | str | None = None
) -> tuple[int, dict[str, Any]]:
    on_devices = {name: part for name, part in parts.items() if not name.endswith((*MEMORIES, RATE_CONTROL))}
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), on_devices)
    free(on_devices)
    return read(workdir, parts | like, model, step)
