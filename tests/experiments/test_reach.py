"""What the report says of the weights that `fitted` logged."""

import pytest

from experiments.outputs.reach import COLUMNS, reaches


def rows(*by_step, lags=4, prefix="credit/"):
    names = "lag_0", "lag_1", "lag_2", "later"
    logged = [{**dict(zip(names, own, strict=True)), "outcome": own[0], "lags": lags} for own in by_step]
    return [{"step": n} | {prefix + name: x for name, x in own.items()} for n, own in enumerate(logged, 1)]


ONES = 1, 1, 1, 1


@pytest.mark.parametrize(
    ("logged", "words"),
    [
        (rows(ONES, (2, 0, 0, 0)), "100% for its own turn, and nothing for any earlier turn. Every turn"),
        (rows(ONES, (2, 0.2, 1.8, 0)), "its own turn, 90% at a lag of 2, and at most 10% for any other turn"),
        (rows((2, 0, 0, 0), ONES), "At step 2, the rewards reached all the turns before them, which is unbiased"),
        (rows(ONES, (2, 0, 0, 0), (2, 1, 1, 1)), "at most 50% for any earlier turn. "),
        (rows(ONES, (2, 0, 0, 0), (2, 1, 1, 1)), "in 2 of 3 steps, first at step 2."),
        (rows((2, 0, 2, 2), lags=2), "its own turn, and nothing for any earlier turn"),
        (rows(ONES), "no safe way"),
        (rows(ONES, lags=0), "nothing to choose"),
    ],
)
def test_the_words_say_what_it_chose(logged, words):
    (reach,) = reaches([{"step": 0, "eval/reward": 0}, *logged])
    assert words in reach["words"]


def test_each_seat_has_a_picture_and_a_long_run_has_stretches():
    ann, bob = rows(*[ONES, (4, 0, 2, 0)] * COLUMNS, prefix="credit/ann/"), rows(ONES, prefix="credit/bob/")
    first, second = reaches(ann + bob)
    assert (first["name"], second["name"], first["stretches"][-1]) == ("ann", "bob", (2 * COLUMNS - 1, 2 * COLUMNS))
    assert first["weights"] == [[weight] * COLUMNS for weight in (1, 0.5, 0.75, 0.5)]
    assert not reaches([{"step": 1, "credit/lag_0": 3, "credit/count": 1}])
