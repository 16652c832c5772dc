"""Every preset again, as float64 loops over ragged lists, written from the formulas. Shares no code with rl.credit."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from rl.credit import Group


@dataclass
class Episode:
    turn: list
    turn_rewards: dict
    outcome_rewards: dict
    entropy: list
    token_reward: list
    value: list
    answer_logp: list
    state: list
    node: list
    last_state: int = -1

    def __post_init__(self):
        self.r = [sum(rewards) for rewards in zip(*self.turn_rewards.values(), strict=True)]
        self.R = sum(self.outcome_rewards.values())
        self.n = self.turn[-1]


def random_episodes(rng, size, turns):
    """Episodes of unequal lengths, about half of which fork from an earlier one. Rewards often tie."""

    def draw():
        return rng.choice([0.0, 0.25, 1.0, rng.randint(-64, 64) / 32])

    episodes = []
    for i in range(size):
        length = rng.randint(1, turns)
        turn = [k for k in range(length) for _ in range(rng.randint(1, 3))]
        rewards = {name: [draw() for _ in range(length)] for name in ("tool", "hit")}
        node = [1000 * i + k for k in range(length)]
        if episodes and rng.random() < 0.5:
            origin = rng.choice(episodes)
            shared = min(origin.n, length - 1, rng.randint(1, turns))
            node[:shared] = origin.node[:shared]
            for name in rewards:
                rewards[name][:shared] = origin.turn_rewards[name][:shared]
        episode = Episode(
            turn=turn,
            turn_rewards=rewards,
            outcome_rewards={"exact": draw(), "format": draw()},
            entropy=[rng.randint(0, 64) / 16 for _ in turn],
            token_reward=[draw() for _ in turn],
            value=[draw() for _ in range(length)],
            answer_logp=[-3 * rng.random() for _ in range(length + 1)],
            state=[7] + [rng.choice([7, 8, 2**30, 100 + 1000 * i + k]) for k in range(1, length)],
            node=node,
            last_state=rng.choice([-1, -1, 7, 8, 99]),
        )
        episodes.append(episode)
    return episodes


def pack(episodes, g, k, t):
    """A Group of shape (g, k, t), with NaN wherever a number must not be read."""

    def table(rows, width, fill, spare):
        return np.array([row + [fill] * (width - len(row)) for row in rows] + [[spare] * width] * (g - len(rows)))

    def field(name, width, fill=np.nan):
        return table([getattr(e, name) for e in episodes], width, fill, fill)

    return Group(
        turn=field("turn", t, -1),
        turn_rewards={n: table([e.turn_rewards[n] for e in episodes], k, 0.0, np.nan) for n in ("tool", "hit")},
        outcome_rewards={
            n: table([[e.outcome_rewards[n]] for e in episodes], 1, 0.0, np.nan)[:, 0] for n in ("exact", "format")
        },
        valid=np.arange(g) < len(episodes),
        entropy=field("entropy", t),
        annotations={
            "value": field("value", k),
            "answer_logp": field("answer_logp", k + 1),
            "token_reward": field("token_reward", t),
        },
        state=field("state", k, -1),
        node=field("node", k, -1),
        last_state=table([[e.last_state] for e in episodes], 1, -1, -1)[:, 0],
    )


def z(x, peers):
    return (x - statistics.fmean(peers)) / (statistics.stdev(peers) + 1e-4) if len(peers) > 1 else 0.0


def at(values, k):
    return values[k] if k < len(values) else 0.0


def total(e):
    return e.R + sum(e.r)


def to_go(e, k, gamma):
    return sum(gamma ** (j - k) * e.r[j] for j in range(k, e.n + 1)) + gamma ** max(e.n - k, 0) * e.R


def constant_cost(group, name):
    going_on = [x for o in group for x in o.turn_rewards[name][:-1]]
    for value, count in Counter(going_on).items():
        indices = {k for o in group for k, x in enumerate(o.turn_rewards[name]) if x == value}
        if value < 0 and count > len(going_on) / 2 and 0 not in going_on and len(indices) > 1:
            return value
    return 0.0


def without_cost(group, e):
    """The group and one of its episodes, with no constant cost."""
    costs = {name: constant_cost(group, name) for name in e.turn_rewards}
    free = [
        replace(o, turn_rewards={name: [x and x - costs[name] for x in own] for name, own in o.turn_rewards.items()})
        for o in group
    ]
    return free, next(twin for o, twin in zip(group, free, strict=True) if o is e)


def cost_to_go(group, e, k, gamma=1.0, scaled=False):
    costs = {name: constant_cost(group, name) for name in e.turn_rewards}
    if not any(costs.values()):
        return 0.0

    def paid(o, start, gamma):
        return sum(c * gamma**j for n, c in costs.items() for j, x in enumerate(o.turn_rewards[n][start:]) if x)

    spreads = [statistics.stdev(x) for x in (map(total, without_cost(group, e)[0]), (paid(o, 0, 1) for o in group))]
    return (paid(e, k, gamma) - statistics.fmean(paid(o, k, gamma) for o in group)) / max(1, *spreads) ** scaled


def z_with_cost(x, peers, others):
    if statistics.stdev(others) <= 1e-4 and statistics.stdev(peers) > 2 * statistics.stdev(others):
        return (x - statistics.fmean(peers)) / max(statistics.stdev(peers), 1)
    return z(x, peers)


# Each function gives the advantage of token t of episode e, which lies in turn k.


def grpo_or(group, e, k, t):
    return z(e.R, [o.R for o in group])


def grpo_mr(group, e, k, t):
    return z(total(e), [total(o) for o in group])


def grpo_separate(group, e, k, t):
    return grpo_or(group, e, k, t) + z(sum(e.r), [sum(o.r) for o in group])


def dr_grpo(group, e, k, t):
    return total(e) - statistics.fmean(total(o) for o in group)


def rloo(group, e, k, t):
    return total(e) - statistics.fmean(total(o) for o in group if o is not e)


def gdpo(group, e, k, t, weights=()):
    def named(o):
        return o.outcome_rewards | {name: sum(x) for name, x in o.turn_rewards.items()}

    return sum(dict(weights).get(name, 1) * z(x, [named(o)[name] for o in group]) for name, x in named(e).items())


def mt_grpo(group, e, k, t, alpha=1.0, r=lambda e: e.r):
    later = range(k, max(o.n for o in group) + 1)
    turns = sum(alpha ** (j - k) * z(at(r(e), j), [at(r(o), j) for o in group]) for j in later)
    return turns + alpha ** (e.n - k) * grpo_or(group, e, k, t)


def tree_mt_grpo(group, e, k, t, alpha=1.0):
    advantage = alpha ** (e.n - k) * grpo_or(group, e, k, t)
    for j in range(k, e.n + 1):
        siblings = {o.node[j]: o.r[j] for o in group if o.n >= j and o.node[:j] == e.node[:j]}
        advantage += alpha ** (j - k) * z(e.r[j], list(siblings.values()))
    return advantage


def reward_to_go(group, e, k, t, gamma=1.0):
    return to_go(e, k, gamma) - statistics.fmean(to_go(o, k, gamma) for o in group)


def gigpo(group, e, k, t, weight=1.0, gamma=0.95):
    whole, (group, e) = dr_grpo(group, e, k, t), without_cost(group, e)
    peers = [to_go(o, j, gamma) for o in group for j in range(o.n + 1) if o.state[j] == e.state[k]]
    return whole + weight * (to_go(e, k, gamma) - statistics.fmean(peers))


END = "end"


def following(e, k):
    """The state after turn k."""
    return e.state[k + 1] if k < e.n else END if e.last_state < 0 else e.last_state


def from_state(group, state):
    return [(o, j) for o in group for j in range(o.n + 1) if o.state[j] == state]


def graph_values(group, by_turn, at_end, gamma, best):
    """The value of each turn. The mean's values solve a linear system, and the best's are iterated."""

    def edge(o, j):
        return o.state[j], by_turn(o, j) + at_end(o) * (following(o, j) == END), following(o, j)

    edges = [edge(o, j) for o in group for j in range(o.n + 1)]
    edges += [(o.last_state, at_end(o), END) for o in group if o.last_state >= 0]
    nodes = {node: n for n, node in enumerate({END, *(source for source, _, _ in edges)})}
    leaving = [[(r, nodes[target]) for source, r, target in edges if source == node] for node in nodes]
    if best:
        value = [0.0] * len(nodes)
        for _ in nodes:
            value = [max((r + gamma * value[target] for r, target in own), default=0.0) for own in leaving]
    else:
        moves = [[sum(target == n for _, target in own) / max(len(own), 1) for n in nodes.values()] for own in leaving]
        paid = [sum(r for r, _ in own) / max(len(own), 1) for own in leaving]
        value = np.linalg.solve(np.eye(len(nodes)) - gamma * np.array(moves), paid)
    return lambda o, j: edge(o, j)[1] + gamma * value[nodes[following(o, j)]] if j <= o.n else at_end(o)


def state_graph(group, e, k, t, gamma=0.9, best=False):
    free, twin = without_cost(group, e)
    charged = {id(o): original for o, original in zip(free, group, strict=True)}
    highest, lowest = max(map(total, group)), min(map(total, group))
    pull = (highest - lowest) * (len(set(map(total, free))) > 1)
    means = [statistics.fmean(o.r[j] for o in free if o.n >= j) for j in range(max(o.n for o in free) + 1)]
    q = graph_values(free, lambda o, j: o.r[j] - means[j], lambda o: o.R, 1.0, False)
    p = graph_values(free, lambda o, j: 0.0, lambda o: pull * (total(charged[id(o)]) == highest), gamma, best)

    def value(o, j):
        return q(o, j) + p(o, j) + sum(means[j : o.n + 1]) - statistics.fmean(sum(means[j : x.n + 1]) for x in free)

    def with_cost(o, j):
        return value(o, j) + cost_to_go(group, charged[id(o)], j)

    peers = found if len(found := from_state(free, e.state[k])) > 1 else [(o, k) for o in free]
    return z_with_cost(with_cost(twin, k), [with_cost(*peer) for peer in peers], [value(*peer) for peer in peers])


def graph_gpo(group, e, k, t, weight=1.0, gamma=0.1):
    whole, (group, e) = grpo_mr(group, e, k, t), without_cost(group, e)

    def after(o, j):
        return "won" if following(o, j) == END and total(o) > 0 else following(o, j)

    distance, frontier = {"won": 0}, ["won"]
    for node in frontier:
        for o in group:
            for j in range(o.n + 1):
                if after(o, j) == node and o.state[j] not in distance:
                    distance[o.state[j]] = distance[node] + 1
                    frontier.append(o.state[j])

    def paid(o, j):
        return 10 * gamma ** distance.get(after(o, j), max(distance.values()) + 1)

    peers = [paid(o, j) for o, j in from_state(group, e.state[k])]
    step = (paid(e, k) - statistics.fmean(peers)) / (statistics.stdev(peers) + 1e-6) if len(peers) > 1 else 0.0
    return whole + weight * step


def hgpo(group, e, k, t, history=2, alpha=1.0, gamma=0.95):
    costs = [cost_to_go(group, o, j, gamma, scaled=True) for o, j in [(e, k), *from_state(group, e.state[k])]]
    cost, (group, e) = costs[0] - statistics.fmean(costs[1:]), without_cost(group, e)
    found = []
    for m in range(1, min(history, k) + 2):
        last = e.state[k + 1 - m : k + 1]
        peers = [to_go(o, j, gamma) for o in group for j in range(m - 1, o.n + 1) if o.state[j + 1 - m : j + 1] == last]
        if abs(centered := to_go(e, k, gamma) - statistics.fmean(peers)) > 1e-12:
            found.append(((m + 1) ** alpha, centered / (statistics.pstdev(peers) + 1e-6)))
    return cost + sum(w * x for w, x in found) / (sum(w for w, _ in found) + 1e-6)


def lag_terms(group, e, k, lags, skips_ties=True):
    centered = [at(e.r, j) - statistics.fmean(at(o.r, j) for o in group) for j in range(max(o.n for o in group) + 1)]
    differing = [j for j in range(k, len(centered)) if abs(np.ptp([at(o.r, j) for o in group])) > 1e-9]
    terms = [0.0] * (lags + 1)
    for j in differing:
        terms[0 if skips_ties and j == differing[0] else min(j - k, lags)] += centered[j]
    return [*terms, e.R - statistics.fmean(o.R for o in group)]


def fitted(group, e, k, t, lags=16, steps=None, weights=None):
    return np.dot(lag_terms(group, e, k, lags), np.ones(lags + 2) if weights is None else weights)


def fork_values(group, e, k, t, gamma=1.0):
    return e.r[k] + (e.R if k == e.n else gamma * e.value[k + 1]) - e.value[k]


def gae(group, e, k, t, gamma=1.0, lam=0.95):
    return sum((gamma * lam) ** (j - k) * fork_values(group, e, j, t, gamma) for j in range(k, e.n + 1))


def mt_ppo(group, e, k, t, gamma=1.0, lam=1.0):
    return gae(group, e, k, t, gamma, lam)


def ppo(group, e, k, t, gamma=1.0, lam=1.0):
    paid = [0.0] * e.n + [total(e)]
    errors = [paid[j] + gamma * at(e.value, j + 1) - e.value[j] for j in range(k, e.n + 1)]
    return sum((gamma * lam) ** j * error for j, error in enumerate(errors))


def information_gain(group, e, k, t, weight=1.0, alpha=1.0):
    def r(o):
        return [x + weight * (math.exp(o.answer_logp[j + 1]) - math.exp(o.answer_logp[j])) for j, x in enumerate(o.r)]

    return mt_grpo(group, e, k, t, alpha, r)


def token_discount(group, e, k, t, gamma=0.99):
    paid = [0.0] * len(e.turn)
    paid[-1] = e.R - statistics.fmean(o.R for o in group)
    for j in range(max(o.n for o in group) + 1):
        last = max(i for i, turn in enumerate(e.turn) if turn <= j)
        paid[last] += at(e.r, j) - statistics.fmean(at(o.r, j) for o in group)
    return sum(gamma**i * x for i, x in enumerate(paid[t:]))


def high_entropy(group, e, k, t, fraction=0.2):
    threshold = np.quantile([h for o in group for h in o.entropy], 1 - fraction)
    return grpo_mr(group, e, k, t) if e.entropy[t] >= threshold - 1e-9 else 0.0


def entropy_bonus(group, e, k, t, alpha=0.4, kappa=2.0):
    advantage = grpo_mr(group, e, k, t)
    return advantage + min(alpha * e.entropy[t], abs(advantage) / kappa)


def token_rewards(group, e, k, t, weight=1.0):
    return grpo_mr(group, e, k, t) + weight * e.token_reward[t]


def advantages(name, episodes, shape, **arguments):
    result = np.zeros(shape)
    for i, e in enumerate(episodes):
        for t, k in enumerate(e.turn):
            result[i, t] = globals()[name](episodes, e, k, t, **arguments)
    return result
