"""Real signals and real threads, against a `Buffer` and a `Recorder`."""

import itertools
import os
import queue
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from helpers import read_all, scalar_step

import jaxreplay as jrp
from jaxreplay.gymnasium import Recorder

CAPACITY = 2**15
posix = pytest.mark.skipif(os.name != "posix", reason="sends signals with os.kill")


class Endless(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(10**9)
    action_space = gymnasium.spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 0.0, False, False, {}


def interrupt(loop, times, number=signal.SIGINT):
    """Calls `loop` over and over, and sends a signal at random moments from another thread."""
    rng, armed = random.Random(0), queue.SimpleQueue()

    def send():
        for _ in range(times):
            armed.get()
            time.sleep(rng.uniform(0, 0.002))
            os.kill(os.getpid(), number)

    previous, interval = signal.signal(number, signal.default_int_handler), sys.getswitchinterval()
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(times):
            try:
                armed.put(None)
                # Python drops an interrupt that lands in a finalizer, so this has an end.
                for _ in range(CAPACITY // 250):
                    loop()
                time.sleep(5)
            except KeyboardInterrupt:
                pass
        sender.join()
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)
        sys.setswitchinterval(interval)


def learn(buffer, batch):
    buffer.update_priorities(batch.index, batch.reward)


@posix
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("number", "times"), [(signal.SIGINT, 200), (signal.SIGTERM, 50)])
def test_signals_lose_no_finished_step_and_store_no_false_one(number, times):
    buffer = jrp.Buffer(scalar_step(), CAPACITY, priority=jrp.Priority())
    batches, started, finished = buffer.batches(4, ahead=2), [], []

    def loop():
        started.append(t := len(started))
        buffer.add(scalar_step(t))
        finished.append(t)
        learn(buffer, buffer.sample(4) if t % 2 else next(batches))

    for _ in range(9):
        loop()
    assert len(buffer) == 9
    interrupt(loop, times, number)
    steps = read_all(buffer.snapshot())
    assert set(finished) <= set(steps.obs.tolist()) <= set(started)
    assert (np.diff(steps.obs) > 0).all()
    assert len(buffer) == len(steps.obs)
    assert (steps.next_obs == steps.obs + 1).all()


@pytest.mark.slow
@posix
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_recorder_that_is_interrupted_saves_every_finished_step(tmp_path):
    env, calls = Recorder(Endless(), CAPACITY), []
    env.reset()

    def loop():
        calls.append(None)
        calls[-1] = env.step(0)[0]
        env.buffer.sample(4)

    loop()
    interrupt(loop, 200)
    jrp.save(tmp_path / "buffer.npz", env.state)
    steps = read_all(jrp.load(tmp_path / "buffer.npz"))
    assert (steps.next_obs == steps.obs + 1).all()
    # A step has an observation to start from if the call before it has finished too.
    finished = {obs for earlier, obs in itertools.pairwise(calls) if earlier and obs}
    assert len(finished) > 200
    assert finished <= set(steps.next_obs.tolist())


@posix
def test_a_handler_may_use_the_buffer():
    buffer, sizes = jrp.Buffer(scalar_step(), CAPACITY), []

    def handler(*_):
        sizes.append(len(buffer))
        with buffer.borrow() as state:
            assert jrp.size(state) == sizes[-1]
        buffer.end_episode(False)
        signal.setitimer(signal.ITIMER_REAL, 0.003)

    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.003)
    try:
        for t in range(2000):
            buffer.add(scalar_step(t))
            buffer.sample(4)
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert sizes
    assert read_all(buffer.snapshot()).obs.tolist() == list(range(2000))


@pytest.mark.slow
def test_two_actors_and_a_learner_lose_nothing():
    buffer = jrp.Buffer(scalar_step(), 4000, num_envs=2, priority=jrp.Priority())

    def act(env, steps):
        zeros = np.zeros(2, int)
        for t in steps:
            step = jrp.Step(zeros + t, zeros + env, zeros, zeros + t + 1, zeros, zeros)
            buffer.add(step, mask=np.arange(2) == env)
            time.sleep(1e-4 * (t % 3))

    for env in range(2):
        act(env, [0])
        learn(buffer, buffer.sample(4))
    with ThreadPoolExecutor(2) as pool:
        actors = [pool.submit(act, env, range(1, 1500)) for env in range(2)]
        while not all(actor.done() for actor in actors):
            batch = buffer.sample(4)
            assert (batch.action == batch.index.env).all()
            learn(buffer, batch)
    for env, actor in enumerate(actors):
        actor.result()
        assert read_all(buffer.snapshot(), env=env).obs.tolist() == list(range(1500))


@pytest.mark.slow
def test_a_learner_thread_beside_a_recorder():
    env = Recorder(Endless(), CAPACITY, priority=jrp.Priority())
    env.reset()
    for _ in range(2):
        env.step(0)
        learn(env.buffer, env.buffer.sample(4))

    def act(steps):
        for _ in range(steps):
            env.step(0)
            time.sleep(1e-4)

    with ThreadPoolExecutor(1) as pool:
        actor = pool.submit(act, 1497)
        while not actor.done():
            learn(env.buffer, env.buffer.sample(4))
        actor.result()
        changed = jrp.update_priorities(env.state, jrp.locate(env.state, 0), 2.0)
        pool.submit(act, 1).result()
    with pytest.raises(RuntimeError, match="would lose them"):
        env.state = changed
    env.state = env.snapshot()
    assert read_all(env.state).obs.tolist() == list(range(1500))


@posix
def test_an_interrupt_never_leaves_the_lock_taken():
    lock = jrp.Buffer(scalar_step(), 1)._keeper.lock
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                for _ in range(10**6):
                    with lock:
                        pass
            except KeyboardInterrupt:
                assert not lock.locked()
    finally:
        signal.signal(signal.SIGALRM, previous)
