"""Stop strings as an automaton over tokens, so that the device sees a stop however it is tokenised."""

from collections.abc import Collection, Sequence

import numpy as np

STATES = 128
STOPPED = STATES - 1


def stop_table(spellings: Sequence[str], stops: Collection[str], end_ids: Collection[int], width: int) -> np.ndarray:
    """The next state [STATES, width] from each state and token. A turn starts in state 0.

    A state is the longest beginning of a stop string that the text ends with.
    """
    prefixes = sorted({stop[:n] for stop in stops for n in range(len(stop))} | {""})
    if not all(stop and stop.isascii() for stop in stops) or len(prefixes) > STOPPED:
        raise ValueError(f"Stop strings must be ASCII, and at most {STOPPED} characters together: {sorted(stops)}.")

    def after(text: str) -> int:
        if text.endswith(tuple(stops)):
            return STOPPED
        return prefixes.index(next(text[n:] for n in range(len(text) + 1) if text[n:] in prefixes))

    by_byte = np.full((STATES, 256), STOPPED, np.int8)
    by_byte[: len(prefixes)] = [[after(prefix + chr(byte)) for byte in range(256)] for prefix in prefixes]

    encoded = [spelling.encode() for spelling in spellings]
    lengths = np.array([len(spelling) for spelling in encoded])
    starts, text = np.cumsum(lengths) - lengths, np.frombuffer(b"".join(encoded), np.uint8)
    table = np.zeros((STATES, width), np.int8)
    states = table[: len(prefixes)]
    states[:] = np.arange(len(prefixes))[:, None]
    for offset in range(lengths.max()):
        (tokens,) = np.nonzero(lengths > offset)
        states[:, tokens] = by_byte[states[:, tokens], text[starts[tokens] + offset]]
    table[:, list(end_ids)] = STOPPED
    return table
