"""What is known of a device without running on it."""

from dataclasses import dataclass

from jax.sharding import Mesh

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """A kind of TPU or GPU. The rates are peaks: JAX's own figures for a TPU, and the maker's for a GPU.

    Attributes:
        kinds: How JAX names it.
        memory_gib: What programs may use. By default JAX takes three quarters of a GPU.
        flops: In bfloat16, each second.
        bandwidth: Bytes of its memory, each second.
        link: Bytes sent one way to each of its two neighbours on a ring, each second.
        float32_cost: How many times as long a matmul takes in float32, at full precision.
    """

    kinds: tuple[str, ...]
    memory_gib: float
    flops: float
    bandwidth: float
    link: float
    float32_cost: float = 6


CHIPS = {
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 15.75, 197e12, 820e9, 45e9),
    "v5p": Chip(("TPU v5", "TPU v5p"), 95.74, 459e12, 2460e9, 90e9),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 31.25, 920e12, 1640e9, 90e9),
    "h100": Chip(("NVIDIA H100 80GB HBM3",), 59.3, 989e12, 3352e9, 225e9, float32_cost=14.8),
}


def device_memory(mesh: Mesh) -> int:
    """The bytes of each device, rounded so that all hosts agree. A CPU states none, and counts as 16 GiB."""
    device = (mesh.local_devices or [mesh.devices.flat[0]])[0]
    # A real GPU is asked, since its user decides how much of it JAX may take.
    if device.platform == "tpu" or device.client.runtime_type == "compile_only_runtime":
        for chip in CHIPS.values():
            if device.device_kind in chip.kinds:
                return int(chip.memory_gib * GIB)
    return round((device.memory_stats() or {}).get("bytes_limit", 16 * GIB) / GIB) * GIB
