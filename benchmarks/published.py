"""The replay of ten algorithms, with the settings that their repositories publish.

Only capacities are reduced, so that all the contenders fit in 6 GB together. Where one env step is
followed by several updates, their batches are drawn at once. Atari episodes have no set length, and
get 1000 steps. No side stores recurrent states.
"""

from typing import Any, NamedTuple

from workloads import Workload

import jaxreplay as jrp


class Algorithm(NamedTuple):
    work: Workload
    published_capacity: int
    tolerates_stale_batches: bool = False
    """Whether a Python loop may draw ahead, with `Buffer.batches`."""

    @property
    def group(self) -> str:
        return "pixels" if self.work.has_pixels else self.work.interface


_TRANSITION = ("obs", "action", "reward", "next_obs", "terminated")
# A sequence model finds each next observation in the following step.
_SEQUENCE = ("obs", "action", "reward", "terminated", "truncated")


def _work(interface: Any, **settings: Any) -> Workload:
    return Workload(
        interface, **{"envs": 1, "episode_length": 1000, "fields": _TRANSITION} | settings
    )


ALGORITHMS = {
    # google-deepmind/mujoco_playground: config/dm_control_suite_params.py, on CheetahRun.
    "brax's SAC": Algorithm(_work("scan", envs=128, capacity=2**22, batch_size=8 * 512), 2**22),
    # younggyoseo/FastTD3: fast_td3/hyperparams.py, on CheetahRun.
    "FastTD3": Algorithm(
        _work(
            "scan",
            envs=1024,
            capacity=1024 * 5120,
            batch_size=2 * 32768,
            view=jrp.Transitions(3, 0.97),
        ),
        1024 * 10240,
    ),
    # MichalBortkiewicz/JaxGCRL: agents/crl/crl.py and utils/config.py, on ant.
    "JaxGCRL": Algorithm(
        _work(
            "scan",
            envs=256,
            capacity=256 * 10_000,
            batch_size=256 * 1000,
            obs="31 floats",
            actions=8,
            time=62,
            episode_length=1001,
            goals="contrastive",
        ),
        256 * 10_000,
    ),
    # vwxyzjn/cleanrl: cleanrl/sac_continuous_action.py, on Hopper.
    "SAC": Algorithm(
        _work("python", capacity=10**6, obs="11 floats", actions=3),
        10**6,
        tolerates_stale_batches=True,
    ),
    # DLR-RM/rl-baselines3-zoo: hyperparams/tqc.yml, on FetchPush.
    "HER on Fetch": Algorithm(
        _work(
            "python",
            capacity=10**6,
            batch_size=2048,
            obs="Fetch",
            actions=4,
            episode_length=50,
            hindsight=True,
        ),
        10**6,
        tolerates_stale_batches=True,
    ),
    # seohongpark/ogbench: impls/agents/gciql.py, on antmaze-large-navigate. It adds no steps.
    "OGBench": Algorithm(
        _work(
            "python",
            capacity=10**6,
            batch_size=1024,
            obs="29 floats",
            actions=8,
            time=0,
            goals="value and actor",
        ),
        10**6,
    ),
    # google/dopamine: jax/agents/full_rainbow/configs/full_rainbow.gin.
    "Rainbow": Algorithm(
        _work(
            "python",
            capacity=2**15,
            batch_size=32,
            obs="84x84",
            actions=None,
            time=4,
            view=jrp.Transitions(3, 0.99, frame_stack=4),
            prioritized=True,
            alpha=0.5,
        ),
        10**6,
    ),
    # facebookresearch/drqv2: cfgs/config.yaml and dmc.py, on quadruped_walk.
    "DrQ-v2": Algorithm(
        _work(
            "python",
            capacity=10_000,
            obs="3x84x84",
            actions=12,
            time=2,
            episode_length=500,
            view=jrp.Transitions(3, 0.99, frame_stack=3, padding="edge"),
        ),
        10**6,
        tolerates_stale_batches=True,
    ),
    # danijar/dreamerv3: dreamerv3/configs.yaml, as atari100k, whose run ends after 110,000 steps.
    "DreamerV3": Algorithm(
        _work(
            "python",
            capacity=110_000,
            batch_size=16,
            obs="64x64x3",
            actions=None,
            time=4,
            view=jrp.Sequences(65, "cross"),
            fields=_SEQUENCE,
        ),
        5 * 10**6,
    ),
    # google-deepmind/acme: agents/jax/r2d2/config.py, with the actors and frames of run_r2d2.py.
    # A batch of 64, at 4 draws per sequence and a sequence per 40 steps, follows 640 steps.
    "R2D2": Algorithm(
        _work(
            "python",
            envs=64,
            capacity=64 * 520,
            batch_size=64,
            obs="84x84x3",
            actions=None,
            time=10,
            view=jrp.Sequences(121, stride=40),
            prioritized=True,
            alpha=0.9,
            fields=_SEQUENCE,
        ),
        40 * 100_000,
    ),
}
