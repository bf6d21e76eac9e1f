import os

import jax
import pytest

# The suite's time is nearly all compilation. This skips LLVM's passes and keeps XLA's own.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_num_cpu_devices", 8)

# The library must work for users who turn off implicit promotion.
STRICT = {"jax_numpy_dtype_promotion": "strict", "jax_numpy_rank_promotion": "raise"}
for option, value in STRICT.items():
    jax.config.update(option, value)


def pytest_addoption(parser):
    text = "run the code that is written for accelerators, even on a CPU"
    parser.addoption("--accelerator-code", action="store_true", help=text)


def pytest_configure(config):
    if config.getoption("--accelerator-code"):
        jax.lax.platform_dependent = lambda *arguments, cpu, default: default(*arguments)


@pytest.fixture
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param
