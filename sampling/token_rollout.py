"""An episode in progress as tokens: what the local engine decodes into, and what training later reads."""

import copy
import hashlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from envs.formats import Schemas, quotes_its_stop
from envs.protocol import THINK, End, Outcome, PromptTooLong, Reply
from sampling.chat.tokens import ChatTokenizer, cannot_fit
from sampling.driver import Decode, EnvRunner, Job, Tokenize
from sampling.episode import Episode, Request, Segment, Source
from sampling.rollout import Rollout
from sampling.settings import SHARED, Sampling

COLUMNS = {"source": "i", "turn": "i", "logp": "f", "entropy": "f"}
"""What is kept beside each token, with its type code. Unlike lists, arrays cost the garbage collector nothing."""


async def generate_with_engine(rollout: "TokenRollout") -> Reply:
    """The `generate` of training: tokenises the prompt, and waits while the engine decodes the reply in some batch.

    It must run in a job of the `Scheduler`, and raises what `begin_turn` raises.
    """
    await rollout.begin_turn()
    await Decode([rollout])  # `Replica.record` adds the tokens through `extend`, and `Scheduler.park` resumes here.
    return rollout.end_turn()


class _TurnEnd(NamedTuple):
    """Where a reply ended, so that a later prompt can follow it.

    Attributes:
        segment: The index of the reply's segment. `length` is how many tokens that segment then had.
        has_end_token: Whether the policy closed the reply itself. If not, the chat template closes it.
        tools: The tools that the context had offered by then.
    """

    segment: int = 0
    length: int = 0
    has_end_token: bool = False
    tools: Schemas = ()


class TokenRollout(Rollout):
    """A rollout that keeps every token with its source, its turn and the log-prob that it was sampled with.

    A turn is `begin_turn`, some calls of `extend` by the scheduler, and `end_turn`.
    Sampled ids are kept as they are, and never encoded again.

    Attributes:
        player: The name of the weights that sample it.
        job: Its coroutine, which the scheduler resumes when the reply is whole. It is None until that has started.
        segments: The columns of each `Segment` so far. The last one is the current context.
        reply: The tokens of the reply that is being sampled.
        stops: The strings at which decoding pauses. `stop_state` is how far the engine has got in matching them.
        sampled: How many tokens it has sampled in all turns, which indexes its stream of random numbers.
    """

    player = SHARED

    def __init__(self, request: Request, chat: ChatTokenizer, limits: Sampling) -> None:
        super().__init__(request, limits)
        self.chat = chat
        self.job: Job | None = None
        self.segments: list[dict[str, Any]] = []
        self.reply: list[int] = []
        self.stops = frozenset[str]()
        self.branch: tuple[tuple[int, int], ...] = ()
        self.probe = False
        self.stop_state = self.sampled = self._turn_tokens = self._clipped = self._hashed = self._routed = 0
        self._turn_ends: list[_TurnEnd] = []
        self._tools_shown: Schemas = ()
        self._versions = array("i")
        self._routes_version: int | None = None
        self._sketches: dict[int, np.ndarray] = {}

    @property
    def context(self) -> list[int]:
        """The tokens that the policy sees: the last segment's own list, which exists from the first `begin_turn` on."""
        return self.segments[-1]["tokens"]

    async def begin_turn(self) -> None:
        """Tokenises `prompt` and adds it to the context, and sets `state` and `stops` for the new turn.

        A prompt that follows the last turn is appended as an observation. Any other starts a new segment, which begins
        with the tokens up to the end of the turn that it follows, if it follows one.

        Raises:
            PromptTooLong: The context would reach `sampling.max_context`. The rollout is then unchanged.
            TemplateRefusal: The messages are malformed, or the chat template rejects them.
        """
        prompt, last_turn, limit = self.prompt, len(self.turns) - 1, self.limits.max_context
        before = self._turn_ends[prompt.follows] if self.turns and prompt.follows is not None else _TurnEnd()
        room, new_tools = limit - before.length, [tool for tool in prompt.tools if tool not in before.tools]
        tokens = None
        if not cannot_fit(prompt.messages, new_tools, room):
            tokens = await Tokenize(self.chat, self.chat.render(prompt, before.has_end_token, before.tools))
        if tokens is None or len(tokens) >= room:
            size = f"over {limit}" if tokens is None else len(tokens)
            raise PromptTooLong(
                f"The prompt of task {self.request.task.id!r} has {size} tokens, which leaves no room in "
                f"sampling.max_context={limit}."
            )
        if not self.turns:
            self._start_segment(tokens)
        elif prompt.follows == last_turn:
            self._append(tokens, Source.OBSERVATION, last_turn)
        else:  # An earlier turn's sampled ids are only context here. They are trained on in their own segment.
            self._start_segment([*self.segments[before.segment]["tokens"][: before.length], *tokens])

        self._tools_shown = [*before.tools, *new_tools]
        self.state = self._hash_context() if prompt.state is None else prompt.state
        self.stops = frozenset({*prompt.stop, *(self._thinking_tags() if self.limits.thinking_budget else ())})
        self.stop_state, self._turn_tokens, self._cut = 0, 0, True
        header = self.chat.decode(self.context[-32:]).rstrip()  # Some templates open a thinking block for the policy.
        self._opened = next((opening for opening in self._thinking_tags() if header.endswith(opening)), "")
        self._inside, self._scanned = {self._opened}, 0

    def room(self) -> int:
        """Returns how many tokens the engine may sample before it must call `extend`.

        That is what is left of the turn's token limit and of `sampling.max_context`, and inside a thinking block also
        of `sampling.thinking_budget`, whichever is least. At 0 or less the turn is over.
        """
        limit = min(self.limits.max_turn_tokens, self.prompt.max_tokens or self.limits.max_turn_tokens)
        if self.limits.thinking_budget and self._unclosed_thinking():
            limit = min(limit, self.limits.thinking_budget)
        return min(limit - self._turn_tokens, self.limits.max_context - len(self.context))

    def script(self, most: int) -> Sequence[int]:
        """Returns up to `most` tokens that `Request.script` forces next in this turn. Usually there are none.

        This consumes nothing: the place in the script moves with `extend`.
        """
        turn, script = len(self.turns), self.request.script
        return script[turn][self._turn_tokens : self._turn_tokens + most] if turn < len(script) else ()

    def extend(
        self,
        tokens: Sequence[int],
        logp: Iterable[float],
        entropy: Iterable[float],
        hit_stop: bool,
        version: int | None = None,
    ) -> bool:
        """Adds sampled tokens to the reply and the context.

        If a thinking block has used up its budget, its closing tag is added too, as `FORCED` tokens, provided it fits.

        Args:
            tokens: The new ids, at least one. `logp` and `entropy` have the sampler's value for each.
            hit_stop: Whether the last token completed a stop string. That does not end the turn inside a thinking
                block, or where the string is only part of a tool call's argument.
            version: How many updates the sampling weights have had, if they may change during the episode.

        Returns:
            Whether the turn is over: at an end-of-turn token, at a stop string, or cut off for lack of `room`.
        """
        self._append(tokens, Source.POLICY, len(self.turns), logp, entropy)
        if version is not None:
            self._versions.extend([version] * len(tokens))
        self.reply += tokens
        self.sampled += len(tokens)
        self._turn_tokens += len(tokens)
        if tokens[-1] in self.chat.end_ids or (hit_stop and not self._unclosed_thinking() and not self._quotes_stop()):
            self._cut = False
            return True
        budget = self.limits.thinking_budget
        if budget and self._turn_tokens >= budget and self._unclosed_thinking():
            closing = self.chat.encode("\n".join(["", *self._unclosed_thinking(), ""]))
            if len(self.context) + len(closing) < self.limits.max_context:
                self._append(closing, Source.FORCED, len(self.turns))
                self.reply += closing
        return self.room() <= 0

    def end_turn(self) -> Reply:
        """Returns the sampled reply as the environment reads it: as text, without its end-of-turn token.

        The text keeps any stop string, and begins with the opening tag of a thinking block if the template wrote one.
        Call this once, after `extend` has returned true: it empties `reply`, and notes where the turn ended for later
        prompts to follow. `add_reply` is what adds the turn to `turns`.
        """
        tokens, self.reply = self.reply, []
        ended = tokens[-1] in self.chat.end_ids
        text = self._opened + self.chat.decode(tokens[: len(tokens) - ended])
        self._turn_ends.append(_TurnEnd(len(self.segments) - 1, len(self.context), ended, self._tools_shown))
        call_format = self.chat.dialect.format if self.prompt.tools else None
        return Reply(text, self._turn_tokens, self._cut, len(self.context) - len(tokens), call_format)

    def add_routes(self, read_from: Callable[[int], np.ndarray], version: int | None) -> None:
        """Records which experts the context's tokens were routed to, so that the update can replay them.

        Args:
            read_from: Returns the routes [tokens, layers, active experts] from a position on.
            version: As in `extend`. New weights compute the whole context again, so their routes replace the old ones.
        """
        if version != self._routes_version:
            self.segments[-1]["routes"], self._routed, self._routes_version = [], 0, version
        routes = read_from(self._routed)
        self.segments[-1]["routes"].append(routes)
        self._routed += len(routes)

    def add_top(self, ids: np.ndarray, logp: np.ndarray) -> None:
        """Records the sampler's top-k ids and log-probs, each [tokens, k], for the tokens of the next `extend`."""
        self.segments[-1]["top"].append((ids.copy(), logp.copy()))  # A view would keep the whole batch alive.

    def add_sketch(self, sketch: np.ndarray) -> None:
        """Adds the sketch of the tokens of the next `extend` to that of their turn."""
        self._sketches[len(self.turns)] = self._sketches.get(len(self.turns), 0) + sketch

    def shorten(self, text: str) -> str:
        """Cuts a text to `sampling.max_result_tokens` of the policy's tokens. A cut counts in `Episode.clipped`."""
        clipped = self.chat.clip(text, self.limits.max_result_tokens)
        self._clipped += clipped != text
        return clipped

    def finish(self, end: End, outcome: Outcome, **fields: Any) -> Episode:
        """Sets and returns `episode`, with its segments. Any versions from `extend` become its annotation "version"."""
        segments = tuple(Segment.of({**s, "text": self.chat.decode_each(s["tokens"])}) for s in self.segments)
        fields |= {"branch": self.branch, "probe": self.probe, "segments": segments, "clipped": self._clipped}
        sketches = np.stack(list(self._sketches.values())) if self._sketches else None
        episode = super().finish(end, outcome, sketches=sketches, **fields)
        self.episode = episode.annotated("version", "token", self._versions) if self._versions else episode
        return self.episode

    def copy(self) -> "TokenRollout":
        """Returns an independent rollout at the same point, for use between `begin_turn` and the first `extend`.

        The copy has no job, and the caller must open its environment. It samples with the same random numbers as this
        one until the caller gives it a `branch` of its own.
        """
        twin = copy.copy(self)
        twin.env, twin.job, twin.reply, twin._hash = EnvRunner(), None, [], self._hash.copy()
        twin.turns, twin._turn_ends, twin._versions = self.turns[:], self._turn_ends[:], self._versions[:]
        twin._sketches = dict(self._sketches)
        twin.segments = [{name: values[:] for name, values in segment.items()} for segment in self.segments]
        self.env.copies.append(twin.env)
        return twin

    def _thinking_tags(self) -> dict[str, str]:
        """Maps each tag that opens a thinking block to the tag that closes it."""
        return dict([self.prompt.thinking, THINK])

    def _unclosed_thinking(self) -> list[str]:
        """Returns the closing tags of the reply's open thinking blocks. Each call reads only the reply's new tokens."""
        tags = self._thinking_tags()
        if self._scanned < len(self.reply):
            longest = max(len(tag.encode()) for pair in tags.items() for tag in pair)
            text = self.chat.decode(self.reply[max(self._scanned - longest, 0) :])
            opened = {opening for opening, closing in tags.items() if text.rfind(opening) > text.rfind(closing)}
            self._inside = opened | {opening for opening in self._inside & set(tags) if tags[opening] not in text}
            self._scanned = len(self.reply)
        return [closing for opening, closing in tags.items() if opening in self._inside]

    def _quotes_stop(self) -> bool:
        """Returns whether the stop string that was just written is only part of a tool call's argument."""
        if self.prompt.format is None:
            return False
        return quotes_its_stop(self._opened + self.chat.decode(self.reply), self.prompt.stop)

    def _hash_context(self) -> str:
        """Returns a hash of the context, for a state that the environment does not name. It reads only new tokens."""
        self._hash.update(array("i", self.context[self._hashed :]))
        self._hashed = len(self.context)
        return self._hash.hexdigest()

    def _start_segment(self, tokens: Sequence[int]) -> None:
        """Begins a new context with some prompt tokens."""
        columns = {name: array(code) for name, code in COLUMNS.items()}
        self.segments.append({"tokens": [], "routes": [], "top": [], **columns})
        self._hash, self._hashed, self._routed = hashlib.blake2b(digest_size=8), 0, 0
        self._append(tokens, Source.PROMPT, len(self.turns) - 1)

    def _append(self, tokens: Sequence[int], source: Source, turn: int, *measured: Iterable[float]) -> None:
        """Adds tokens to the context. `measured` is their log-probs and their entropies, which are 0 by default."""
        columns = tokens, [source] * len(tokens), [turn] * len(tokens), *(measured or [[0.0] * len(tokens)] * 2)
        for name, values in zip(("tokens", *COLUMNS), columns, strict=True):
            self.segments[-1][name].extend(values)
