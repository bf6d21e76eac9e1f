"""One of two processes: trains, saves, and is killed in the middle of a second save."""

import os
import pathlib
import signal
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental import multihost_utils

import jaxreplay as jrp
from jaxreplay._src.contents import export
from jaxreplay.examples import data_parallel

address, process, folder = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
sharding = data_parallel.over_all_devices()
state = data_parallel.train(data_parallel.start(sharding), jax.random.key(0), steps=30).buffer
assert "size=960, " in repr(state)

jrp.save(folder / "buffer.npz", state)
with pytest.raises(OSError, match=r"buffer\.npz"):
    jrp.save(folder / "buffer.npz" / "not a folder", state)
loaded = jrp.load(folder / "buffer.npz", sharding=sharding)
batch = multihost_utils.process_allgather(jrp.sample(loaded, jax.random.key(1), 64), tiled=True)
np.savez(folder / f"batch_{process}.npz", *jax.tree.leaves(batch))
buffer = jrp.Buffer.from_state(jrp.load(folder / "buffer.npz", sharding=sharding))
buffer.add(jax.tree.map(lambda x: np.zeros((32, *x.shape), x.dtype), loaded.schema.example))
drawn = buffer.sample(64)
buffer.update_priorities(drawn.index, drawn.reward)
assert len(buffer) == 960 + 32
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder / "orbax", state)

multihost_utils.sync_global_devices("saved")
export._read_bits = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
jrp.save(folder / "buffer.npz", state)
