import pathlib
import signal
import socket
import subprocess
import sys

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreplay as jrp
from jaxreplay.examples import data_parallel


def over(devices):
    return NamedSharding(
        jax.make_mesh((devices,), ("data",), (AxisType.Auto,)), PartitionSpec("data")
    )


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_two_processes_train_and_save_and_one_resumes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, pathlib.Path(__file__).with_name("worker.py"), address]
    workers = [subprocess.Popen([*command, str(i), tmp_path]) for i in range(2)]
    try:
        codes = [worker.wait(timeout=200) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    # The other one may notice first that its peer has gone.
    assert -signal.SIGKILL in codes

    state = jrp.load(tmp_path / "buffer.npz", sharding=over(4))
    batch = jrp.sample(state, jax.random.key(1), 64)
    for process in range(2):
        with np.load(tmp_path / f"batch_{process}.npz") as drawn:
            chex.assert_trees_all_equal(
                list(drawn.values()), jax.device_get(jax.tree.leaves(batch))
            )

    example = data_parallel.walk(np.int32(0), np.int32(0))
    fresh = jrp.init(example, 32_000, num_envs=32, priority=jrp.Priority(), sharding=over(2))
    with ocp.StandardCheckpointer() as checkpointer:
        jrp.save(tmp_path / "again.npz", checkpointer.restore(tmp_path / "orbax", fresh))
    assert (tmp_path / "again.npz").read_bytes() == (tmp_path / "buffer.npz").read_bytes()

    resumed = data_parallel.start(over(4))._replace(buffer=state)
    resumed = data_parallel.train(resumed, jax.random.key(2), steps=900)
    assert jrp.size(resumed.buffer) == 32 * 930
    assert resumed.q_values[0].max() == pytest.approx(0.9**6, abs=0.01)
