"""Exact values of Kuhn poker, from every deal and every line of play under the shipped game's rules.

A strategy maps a situation, which is a card and the moves so far, to the chance of each move.
"""

import itertools

import numpy as np

from envs.suites.games import BETS, CARDS, winnings

SEATS = "first", "second"
SITUATIONS = list(itertools.product(CARDS, [(), ("pass",), ("bet",), ("pass", "bet")]))
UNIFORM = {situation: dict.fromkeys(BETS, 0.5) for situation in SITUATIONS}


def value(first, second):
    """Returns what the first seat wins on average."""

    def expected(cards, moves):
        if (won := winnings(cards[0], cards[1], moves)) is not None:
            return won
        mover = len(moves) % 2
        chances = dict((first, second)[mover][cards[mover], moves])
        chances["illegal"] = 1 - sum(chances.values())
        return sum(chance * expected(cards, (*moves, move)) for move, chance in chances.items())

    return float(np.mean([expected(cards, ()) for cards in itertools.permutations(CARDS, 2)]))


def best_response(seat, opponent):
    """Returns the most that a seat can win on average against a strategy, by trying all 64 pure ones."""
    own = [situation for situation in SITUATIONS if SEATS[len(situation[1]) % 2] == seat]
    pure = (
        {situation: {move: 1.0} for situation, move in zip(own, moves, strict=True)}
        for moves in itertools.product(BETS, repeat=len(own))
    )
    return max(value(mine, opponent) if seat == "first" else -value(opponent, mine) for mine in pure)


def exploitability(strategy):
    """Returns what a best response wins against a strategy, averaged over the seats. It is 0 at an equilibrium."""
    return sum(best_response(seat, strategy) for seat in SEATS) / 2
