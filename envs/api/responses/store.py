"""What `previous_response_id` goes on from."""

import hashlib
import json
from collections import OrderedDict

from envs.api.requests import MAX_BODY, ApiError
from envs.protocol import Message

CAPACITY = 64 * 2**20
"""The most bytes that one endpoint keeps."""
OVERHEAD = 256
"""About what an entry takes beside its text."""


class Store:
    """One endpoint's chats, each under the key of its client and the id of the response that ends it.

    The one that was used longest ago is dropped first.
    """

    def __init__(self) -> None:
        self._chats: OrderedDict[bytes, bytes] = OrderedDict()
        self._size = 0

    def keep(self, key: str, id: str, messages: list[Message]) -> None:
        """Stores a response's chat. Its id must be new."""
        chat = self._chats[_name(key, id)] = _encoded(messages)
        self._size += len(chat) + OVERHEAD
        while self._size > CAPACITY:
            _, dropped = self._chats.popitem(last=False)
            self._size -= len(dropped) + OVERHEAD

    def continued(self, key: str, id: str, added: list[Message]) -> list[Message]:
        """A stored chat and some further messages. Together they have the limit of one request."""
        name = _name(key, id)
        if name not in self._chats:
            message = f"No response {id!r:.60} is stored for this key. Send the whole conversation as `input`."
            raise ApiError(400, message, "previous_response_not_found", "previous_response_id")
        self._chats.move_to_end(name)
        if len(self._chats[name]) + len(_encoded(added)) > MAX_BODY:
            raise ApiError(413, f"The conversation is larger than the limit of {MAX_BODY} bytes.", "request_too_large")
        return [*json.loads(self._chats[name]), *added]


def _name(key: str, id: str) -> bytes:
    return hashlib.sha256(json.dumps([key, id]).encode()).digest()


def _encoded(messages: list[Message]) -> bytes:
    return json.dumps(messages, ensure_ascii=False, separators=(",", ":")).encode()
