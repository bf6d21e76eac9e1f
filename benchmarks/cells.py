"""The sweep: one cell for each feature, interface and size that behaves differently."""

from typing import Any

from workloads import GAMMA, Workload

import jaxreplay as jrp


def _for_envs(name: str, *counts: int, **options: Any) -> dict[str, Workload]:
    return {f"{name}, {n} env{'s' * (n > 1)}": Workload(envs=n, **options) for n in counts}


_THREE_STEPS = jrp.Transitions(3, GAMMA)
_IMAGES: dict[str, Any] = {"envs": 8, "capacity": 50_000, "batch_size": 32}

CELLS = {
    **_for_envs("plain", 1, 64, 1024, 4096),
    "plain, 4096 envs, batch 8192": Workload(envs=4096, batch_size=8192),
    "plain, whole batch": Workload(whole_batch=True),
    "extend by 100": Workload(time=100),
    "obs of 376 floats": Workload(envs=16, capacity=200_000, obs="376 floats"),
    "obs of 20 leaves": Workload(obs="20 leaves"),
    **{f"obs of {size} pixels": Workload(obs=size, **_IMAGES) for size in ("84x84", "64x64x3")},
    "3 steps": Workload(view=_THREE_STEPS),
    "hindsight": Workload(obs="goals", hindsight=True),
    **_for_envs("prioritized", 1, 64, 1024, prioritized=True),
    "prioritized, 67 floats, batch 1024": Workload(
        obs="67 floats", batch_size=1024, prioritized=True
    ),
    "sequences": Workload(batch_size=32, view=jrp.Sequences(64, "cross")),
    "returns to go*": Workload(returns=True, plain_peers=True),
    "prioritized 3-step hindsight*": Workload(
        obs="goals", view=_THREE_STEPS, prioritized=True, hindsight=True, plain_peers=True
    ),
    "vmap over 16 buffers": Workload("vmap", envs=4, capacity=100_000),
    "pure calls from Python": Workload("python"),
    "pure calls from Python, prioritized": Workload("python", prioritized=True),
    "one core": Workload("one core"),
    "sharded": Workload("sharded"),
}

# The interfaces that the named workloads lack.
TINY = ("vmap over 16 buffers", "pure calls from Python, prioritized", "sharded")
