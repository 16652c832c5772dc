"""Messages to tokens, by the tokenizer's own template. What a message holds never becomes a control token."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2
import tokenizers

from envs.api.calls import Spelled, offer, spell_out, uses_tools
from envs.protocol import Message, Prompt
from sampling.settings import Template
from sampling.word_mark import without_word_mark

# Private-use characters. They stand in for spelled-out markers, and for a reply, while a template renders.
HIDE, REPLY = "\U000f0000", "\U000f0001"
CUT = " [cut]"
PROBE = json.dumps([{"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": {}}}])
LONGEST_TOKEN = 128
"""No token has more characters, which bounds how much of a long text must be read."""


class Chat:
    """A tokenizer and its chat template."""

    def __init__(self, tokenizer: Any, end_ids: Iterable[int], template: Template = Template()) -> None:  # noqa: B008
        if not tokenizer.chat_template:
            raise ValueError("model.name: the tokenizer has no chat template. Name one with model.tokenizer.")
        self.tokenizer = tokenizer
        self._controls: dict[str, int] = tokenizer.get_added_vocab()
        markers = [control for control in self._controls if control.strip()]  # Gemma lists runs of newlines too.
        self._hidden = [*sorted(markers, key=len, reverse=True), HIDE, REPLY]
        self._control = _control_pattern(tokenizer)
        self._marker = re.compile("|".join(map(re.escape, self._hidden)))
        self._day = datetime.date.fromisoformat(template.date) if template.date else datetime.date.today()
        self._variables = template.variables
        # Flags such as split_special_tokens miss added tokens that are not marked special.
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        plain: dict[str, Any] = {**description, "added_tokens": [], "truncation": None, "padding": None}
        self._opening = tokenizers.Tokenizer.from_str(json.dumps(plain))
        """For the start of a text, which a tokenizer such as SentencePiece marks as if a space came before it."""
        unmarked = without_word_mark(plain)
        self._plain = self._opening if unmarked == plain else tokenizers.Tokenizer.from_str(json.dumps(unmarked))
        self._decoder = tokenizer.backend_tokenizer
        if unmarked["decoder"] != description["decoder"]:
            self._decoder = tokenizers.Tokenizer.from_str(json.dumps({**description, "decoder": unmarked["decoder"]}))
        self._marks_after_control = self._probe_mark_after_control()
        self._renders_tools = functools.lru_cache(64)(self._probe_tools)
        # A template's glue comes again in every turn, and a prompt in every episode of its group.
        self._encode_part = functools.lru_cache(256)(self._encode_between_markers)

        self.end_id = self.follow([{"role": "user", "content": "?"}], ended=False)[0]
        """The token with which the template closes a reply."""
        if self.end_id not in self._controls.values():
            raise ValueError("model.name: the chat template must close a reply with a control token.")
        self.end_ids = frozenset({*end_ids, self.end_id})

    def open(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = (), trusted: bool = True
    ) -> list[int]:
        """A context, up to where the policy begins its reply. Only a `trusted` system message may hold markers."""
        return self.encode(self._render(self._escape(messages, trusted), tools), opening=True)

    def follow(
        self, messages: Sequence[Message], ended: bool, tools: Sequence[Mapping[str, Any]] = (), trusted: bool = True
    ) -> list[int]:
        """What comes between two replies. `ended` says that the first has its own end-of-turn token."""
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY}]
        after = self._render([*before, *self._escape(messages, trusted)], tools).partition(REPLY)[2]
        return self.encode(after)[ended:]

    def of_prompt(self, prompt: Prompt, ended: bool = False) -> list[int]:
        """A prompt's whole context, or what it adds to the reply that it `follows`, which may have `ended` itself."""
        messages, tools = prompt.messages, prompt.tools
        if prompt.from_client:
            messages, tools = self.renderable(messages, tools, whole=prompt.follows is None)
        if prompt.follows is None:
            return self.open(messages, tools, trusted=not prompt.from_client)
        return self.follow(messages, ended, tools, trusted=not prompt.from_client)

    def renderable(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], whole: bool = True
    ) -> tuple[Sequence[Message], Sequence[Mapping[str, Any]]]:
        """Messages in OpenAI's form and their tools, with those written into the messages if the template has none."""
        if not uses_tools(messages, tools) or self._renders_tools(PROBE):
            return messages, tools
        return offer(Spelled(), messages, tools).messages if whole else spell_out(Spelled(), messages), ()

    def exchange(
        self, before: Sequence[Message], reply: Message, tools: Sequence[Mapping[str, Any]] = ()
    ) -> tuple[str, str]:
        """For `encode`: the prompt of a written reply, and that reply up to its end-of-turn token."""
        earlier = [self._as_written(message) for message in before]
        prompt = self._render(earlier, tools)
        whole = self._apply_template([*earlier, self._as_written(reply)], self._hide(list(tools)), prompt=False)
        ending = self.decode([self.end_id])
        if (reasoning := self._hide(reply.get("reasoning_content", "")).strip()) and reasoning not in whole:
            raise ValueError("The chat template does not render reasoning_content. Put it in the content, or drop it.")
        if not whole.startswith(prompt) or ending not in whole[len(prompt) :]:
            raise ValueError("The chat template does not write this reply as the policy would, after its own prompt.")
        return prompt, whole[len(prompt) : whole.rindex(ending) + len(ending)]

    def closed(self, messages: Sequence[Message]) -> list[int]:
        """A written chat with no further reply begun, as a reward model reads it."""
        written = [self._as_written(message) for message in messages]
        return self.encode(self._apply_template(written, [], prompt=False), opening=True)

    def encode(self, text: str, opening: bool = False) -> list[int]:
        """Trusted text, in which a marker is its control token. It goes on from other text, unless it is `opening`."""
        ids = []
        for index, part in enumerate(self._control.split(text)):
            if index % 2:
                ids.append(self._controls[part if part in self._controls else part.strip()])
            elif part:
                ids += self._encode_part(part, self._marks_after_control if index else opening)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """Any text, with no control token."""
        return _ids(self._plain, text)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens, markers included."""
        return self._decoder.decode(list(ids), skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each token completes. Part of a character completes nothing."""
        pieces, end = [self.spellings[token] for token in ids], 0
        if self._plain is not self._opening:
            self._drop_word_marks(ids, pieces)
        for start in [at for at, piece in enumerate(pieces) if piece.endswith("\ufffd")]:
            if start >= end:
                end, text = start + 1, pieces[start]
                while text.endswith("\ufffd") and end < min(start + 4, len(ids)):
                    end += 1
                    text = self.decode(ids[start:end])
                pieces[start:end] = [""] * (end - start - 1) + [text]
        return pieces

    def clip(self, text: str, limit: int) -> str:
        """The text, or its first `limit` tokens and a note."""
        ids = self.encode_plain(text[: (limit + 1) * LONGEST_TOKEN])
        return text if len(ids) <= limit else self.decode(ids[:limit]).rstrip("\ufffd") + CUT

    @functools.cached_property
    def spellings(self) -> list[str]:
        """The text of each id."""
        ids = [[index] for index in range(len(self.tokenizer))]
        return self._decoder.decode_batch(ids, skip_special_tokens=False)

    def _probe_mark_after_control(self) -> bool:
        """Whether the tokenizer treats the text after a control token as the start of a text."""
        control = next(iter(self._controls), "")
        return _ids(self.tokenizer.backend_tokenizer, control + "a")[1:] != self.encode_plain("a")

    def _drop_word_marks(self, ids: Sequence[int], pieces: list[str]) -> None:
        """Removes the spaces that nobody wrote."""
        controls = set(self._controls.values()) if self._marks_after_control else set()
        for at in range(len(ids)):
            if at == 0 or ids[at - 1] in controls:
                pieces[at] = pieces[at].removeprefix(" ")

    def _encode_between_markers(self, part: str, marked: bool) -> list[int]:
        text = re.sub(f"{HIDE}([0-9]+);", lambda found: self._hidden[int(found[1])], part)
        return _ids(self._opening if marked else self._plain, text)

    def _hide(self, value: Any) -> Any:
        """Some JSON data, with no marker spelled out in any of its texts."""
        if isinstance(value, str):
            return self._marker.sub(lambda found: f"{HIDE}{self._hidden.index(found[0])};", value)
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list | tuple) else value

    def _escape(self, messages: Sequence[Message], trusted: bool = True) -> list[Message]:
        """A system message is the researcher's own text, and may name markers such as `<think>`."""
        return [message if trusted and message["role"] == "system" else self._hide(message) for message in messages]

    def _as_written(self, message: Message) -> Message:
        """A reply may hold the markers that the policy writes, such as `<think>`, but none that frame a message."""
        (escaped,) = self._escape([message])
        if message["role"] != "assistant":
            return escaped
        content = escaped["content"]
        for number, token in self.tokenizer.added_tokens_decoder.items():
            if not token.special and number not in self.end_ids:
                content = content.replace(self._hide(token.content), token.content)
        return {**escaped, "content": content}

    def _render(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> str:
        schemas = self._hide(list(tools))
        if schemas and not self._renders_tools(json.dumps(schemas)):
            raise ValueError("The chat template does not render tools. Use a call format that is not native.")
        return self._apply_template(messages, schemas)

    def _probe_tools(self, schemas_json: str) -> bool:
        """Whether each tool's name appears more often in a prompt with the tools than in the same one without."""
        schemas, question = json.loads(schemas_json), [{"role": "user", "content": "?"}]
        offered, bare = self._apply_template(question, schemas), self._apply_template(question, [])
        names = (schema.get("function", schema)["name"] for schema in schemas)
        return all(offered.count(name) > bare.count(name) for name in names)

    def _apply_template(self, messages: Sequence[Message], schemas: list, prompt: bool = True) -> str:
        template = _dated(self.tokenizer.get_chat_template(tools=schemas or None), self._day)
        options = {"chat_template": template, "add_generation_prompt": prompt, "tokenize": False, **self._variables}
        try:
            return self.tokenizer.apply_chat_template(list(messages), tools=schemas or None, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"The chat template refused the messages: {error}") from None


@functools.lru_cache(maxsize=8)
def _dated(template: str, day: datetime.date) -> str:
    """A template with each reading of the clock replaced by a day. transformers lets no variable be a function."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: json.dumps(day.strftime(call[2])), template)


def _ids(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids


def _control_pattern(tokenizer: Any) -> re.Pattern:
    """Finds control tokens, each with the white space that the tokenizer lets it swallow."""
    added = sorted(tokenizer.added_tokens_decoder.values(), key=lambda token: len(token.content), reverse=True)
    spaces = {True: r"\s*", False: ""}
    return re.compile("(" + "|".join(spaces[t.lstrip] + re.escape(t.content) + spaces[t.rstrip] for t in added) + ")")
