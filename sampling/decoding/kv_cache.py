"""The host's map of a paged KV cache: which tokens each page holds, and who uses it.

Pages form a trie, in which a page's parent holds the tokens before its own. A full page is shared by reference. A page
that nobody uses stays in the trie until its room is needed, so a prefix outlives the episode that computed it.
"""

import bisect
import itertools
import operator
from array import array
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Any

_TOKENS = operator.attrgetter("tokens")


def common_prefix(a: Any, b: Any) -> int:
    """How many tokens two sequences begin with alike."""
    return next(itertools.compress(itertools.count(), map(operator.ne, a, b)), min(len(a), len(b)))


@dataclass(eq=False)
class Page:
    """A page of the pool. It is in the trie once it holds tokens. Its `children` are sorted by theirs."""

    number: int
    tokens: list[int] = field(default_factory=list)
    parent: "Page | None" = None
    children: list["Page"] = field(default_factory=list)
    users: int = 0

    def closest(self, tokens: list[int]) -> tuple["Page", int]:
        """The child that begins most like `tokens`, and how many of them it has."""
        at = bisect.bisect_left(self.children, tokens, key=_TOKENS)
        if at < len(self.children) and self.children[at].tokens == tokens:
            return self.children[at], len(tokens)
        neighbours = ((child, common_prefix(child.tokens, tokens)) for child in self.children[max(at - 1, 0) : at + 1])
        return max(neighbours, key=lambda pair: pair[1], default=(self, 0))

    def link(self, parent: "Page", tokens: list[int]) -> None:
        self.parent, self.tokens = parent, tokens
        bisect.insort(parent.children, self, key=_TOKENS)

    def unlink(self) -> None:
        if self.parent is not None:
            self.parent.children.remove(self)
        self.parent, self.tokens = None, []


@dataclass(eq=False)
class Lease:
    """A text that only grows, and the pages that hold its first `length` tokens or are reserved for the next.

    `table` has the pages' numbers, as the device wants them. Only leases of one `player`, or set of weights, share.
    """

    text: list[int]
    length: int = 0
    pages: list[Page] = field(default_factory=list)
    table: array = field(default_factory=lambda: array("i"))
    player: str = ""


class Prefixes:
    """A pool of `pages` pages of `size` tokens. No method's cost grows with the tokens that a lease already holds."""

    def __init__(self, pages: int, size: int) -> None:
        self.size = size
        self._roots: dict[str, Page] = defaultdict(lambda: Page(-1))
        self._fresh = list(reversed(range(pages)))
        # Oldest first. A page is let go before its parent, so it is also reused before it.
        self._unused: OrderedDict[Page, None] = OrderedDict()

    def available(self) -> int:
        """Pages that no lease uses."""
        return len(self._fresh) + len(self._unused)

    def match(self, lease: Lease, length: int) -> tuple[Page, int]:
        """Gives a lease every full page that continues it, up to `length` tokens.

        Returns the page that continues it best from there, and the length that a copy of that page would give it.
        """
        while True:
            depth = lease.length // self.size
            best, common = self.parent(lease).closest(self._tokens(lease, depth, length))
            if common < self.size:
                return best, depth * self.size + common
            self._share(lease, depth, best)
            lease.length = (depth + 1) * self.size

    def parent(self, lease: Lease) -> Page:
        """A lease's last full page."""
        return lease.pages[lease.length // self.size - 1] if lease.length >= self.size else self._roots[lease.player]

    def reserve(self, lease: Lease, length: int) -> bool:
        """Gives a lease pages for `length` tokens, unless too few are available."""
        missing = -(-length // self.size) - len(lease.pages)
        if missing > self.available():
            return False
        for _ in range(missing):
            page = Page(self._fresh.pop()) if self._fresh else self._unused.popitem(last=False)[0]
            page.unlink()
            page.users = 1
            lease.pages.append(page)
            lease.table.append(page.number)
        return True

    def commit(self, lease: Lease, length: int) -> None:
        """Notes that a lease's pages now hold `length` tokens. One that has become another's twin gives way to it."""
        while lease.length < length:
            depth, parent = lease.length // self.size, self.parent(lease)
            page, tokens = lease.pages[depth], self._tokens(lease, depth, length)
            page.unlink()
            twin, common = parent.closest(tokens) if len(tokens) == self.size else (page, 0)
            if common == self.size:
                self._share(lease, depth, twin)
            else:
                page.link(parent, tokens)
            lease.length = depth * self.size + len(tokens)

    def release(self, lease: Lease) -> None:
        """Takes all of a lease's pages back."""
        while lease.pages:
            self._drop(lease.pages.pop())
        del lease.table[:]
        lease.length = 0

    def _tokens(self, lease: Lease, depth: int, length: int) -> list[int]:
        return lease.text[depth * self.size : min((depth + 1) * self.size, length)]

    def _share(self, lease: Lease, depth: int, page: Page) -> None:
        page.users += 1
        self._unused.pop(page, None)
        for own in lease.pages[depth : depth + 1]:
            own.unlink()
            self._drop(own)
        lease.pages[depth : depth + 1] = [page]
        lease.table[depth : depth + 1] = array("i", [page.number])

    def _drop(self, page: Page) -> None:
        page.users -= 1
        if not page.tokens:
            self._fresh.append(page.number)
        elif not page.users:
            self._unused[page] = None
