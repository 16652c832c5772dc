"""The experts that each token in a replica's cache went to. They lie on the host, in the same pages as its keys."""

from collections.abc import Sequence

import numpy as np

from models.architecture import Architecture


class RouteLog:
    """So an episode that shares a prefix also gets the routes with which that prefix was computed."""

    def __init__(self, a: Architecture, pages: int, size: int) -> None:
        assert a.experts
        self._routes = np.zeros((pages, size, a.layers, a.experts.active), np.min_scalar_type(a.experts.count - 1))

    def copy(self, source: int, target: int) -> None:
        """Copies a page."""
        self._routes[target] = self._routes[source]

    def write(self, table: Sequence[int], start: int, routes: np.ndarray) -> None:
        """Notes the routes [tokens, layers, active] of a text from position `start`."""
        self._routes[self._places(table, start, start + len(routes))] = routes

    def read(self, table: Sequence[int], start: int, end: int) -> np.ndarray:
        """Those of some positions of a text."""
        return self._routes[self._places(table, start, end)]

    def _places(self, table: Sequence[int], start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        depth, offset = np.divmod(np.arange(start, end), self._routes.shape[1])
        return np.asarray(table)[depth], offset
