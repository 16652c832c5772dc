"""Which tasks or examples a step takes. It follows from the step, so a run that resumes has nothing to remember."""

import numpy as np


def batch_places(total: int, seed: int, stream: str, step: int, size: int) -> list[int]:
    """The places of a step's `size` items among `total`. Each stream takes them in a new order every epoch."""
    positions = [divmod(index, total) for index in range((step - 1) * size, step * size)]
    epochs = {epoch for epoch, _ in positions}
    # Step 0, which no run trains on, lies in the epochs before the first.
    keys = {epoch: [seed, *stream.encode(), epoch % 2**32] for epoch in epochs}
    orders = {epoch: np.random.RandomState(key).permutation(total) for epoch, key in keys.items()}
    return [int(orders[epoch][position]) for epoch, position in positions]
