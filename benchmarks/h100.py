"""Has XLA compile a program for an NVIDIA H100 that is not there, and reads what it made.

It shows kernels, loops and memory. It cannot show times or what autotuning would choose.
"""

import os
import re
from typing import NamedTuple
from unittest import mock

os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
import numpy as np
from jax.experimental import topologies

# The card's specifications, under the names of XLA's device description.
SPECIFICATIONS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
KERNEL = re.compile(r" (?:fusion|custom-call|copy|sort)\(")
LOOP = re.compile(r" while\(.*body=%?([\w.\-]+)(?:.*known_trip_count\W+n\W+(\d+))?")


class Report(NamedTuple):
    kernels: int  # in the main loop's body
    launches: int  # for one pass through that body, with its inner loops of known length
    waits: int  # loops and branches whose course the host must read from the card
    callbacks: int
    gigabytes: float
    text_megabytes: float


def inspect(function, *arguments, donate=()):
    """The report on `function`, whose arguments are pytrees of arrays."""
    fields = " ".join(f"{name}: {value}" for name, value in SPECIFICATIONS.items())
    card = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 minor: 10 } "
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {fields} }}"
    )
    found = topologies.get_topology_desc("h100", "cuda", target_config=card, topology="1x1x1")
    place = jax.NamedSharding(jax.sharding.Mesh(np.array(found.devices), "card"), jax.P())
    types = jax.tree.map(jax.typeof, arguments)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), types)
    # A host callback cannot be lowered without a card, so it is counted and left out.
    with mock.patch.object(jax, "pure_callback", side_effect=opaque) as callback:
        lowered = jax.jit(function, donate_argnums=donate).lower(*shapes)
    compiled = lowered.compile()
    text, memory = compiled.as_text(), compiled.memory_analysis()
    used = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    bodies = computations(text)
    loops = LOOP.findall(text)

    def kernels(name):
        return len(KERNEL.findall(bodies[name]))

    def launches(name):
        inner = LOOP.findall(bodies[name])
        return kernels(name) + sum(int(trips or 1) * launches(body) for body, trips in inner)

    entry = re.search(r"ENTRY %?(\S+)", text)[1]
    main = max([body for body, _ in loops] or [entry], key=kernels)
    main = main if 4 * kernels(main) > kernels(entry) else entry  # a lone step is not in a loop
    return Report(
        kernels(main),
        launches(main),
        sum(not trips for _, trips in loops) + text.count(" conditional("),
        callback.call_count,
        (used - memory.alias_size_in_bytes) / 1e9,
        len(lowered.as_text()) / 1e6,
    )


def opaque(callback, result, *arguments, **options):
    zeros = jax.numpy.zeros(result.shape, result.dtype)
    return jax.lax.optimization_barrier((zeros, arguments))[0]


def computations(text):
    """The body of each computation in an HLO module, by name."""
    blocks = (block.strip().removeprefix("ENTRY ") for block in text.split("\n\n"))
    return {block.split()[0].lstrip("%"): block for block in blocks if block.endswith("}")}
