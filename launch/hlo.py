"""What the text of a compiled program shows. Its instructions stand in the order in which they run."""

import re
from collections import Counter

COLLECTIVE = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
MATMUL = re.compile(r"__cublas|__triton\w*gemm| dot\(| convolution\(")


def has_kernel(text: str) -> bool:
    """Whether it calls a kernel that was written in Pallas."""
    return bool(re.search(r'custom_call_target="(tpu_custom_call|__gpu\$xla\.gpu\.triton|triton_kernel_call)', text))


def collectives(text: str) -> dict[str, int]:
    """How many transfers between devices it has, of each kind. One in a loop counts once."""
    return dict(Counter(re.findall(rf" ({COLLECTIVE})(?:-start)?\(", text)))


def overlapped(text: str) -> dict[str, int]:
    """How many of them have a matmul between their start and their end."""
    under_way: dict[str, str] = {}
    hidden: dict[str, str] = {}
    for line in text.splitlines():
        if started := re.search(rf"(%[\w.-]+) = .* ({COLLECTIVE})-start\(", line):
            under_way[started[1]] = started[2]
        elif ended := re.search(r"-done\((%[\w.-]+)\)", line):
            under_way.pop(ended[1], None)
        elif MATMUL.search(line):
            hidden |= under_way
    return dict(Counter(hidden.values()))
