import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import gxflow as gx

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("worker.py")


def launch(folder, steps, *cluster, devices=1, **flags):
    flags |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, WORKER, folder, steps, *cluster]
    return subprocess.Popen(list(map(str, command)), env=os.environ | flags)


def launch_pair(folder, steps, **flags):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return [launch(folder, steps, port, process, **flags) for process in (0, 1)]


def await_checkpoint(folder, process):
    while not list(folder.glob("step-*")):
        assert process.poll() is None
        time.sleep(0.01)


def leaves(folder):
    return jax.tree.leaves(gx.load(folder / "result.safetensors"))


def assert_same(folder, reference, atol):
    for found, expected in zip(leaves(folder), leaves(reference), strict=True):
        np.testing.assert_allclose(found, expected, rtol=atol, atol=atol)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    assert launch(folder, 100).wait(200) == 0
    return folder


def test_twenty_kills_change_no_bit(tmp_path):
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    run = subprocess.run(
        [sys.executable, WORKER.with_name("killer.py"), tmp_path],
        env=env,
        stdout=subprocess.PIPE,
        check=True,
        timeout=400,
    )
    assert int(run.stdout) >= 1, "no kill fell in the middle of a write"
    assert_same(tmp_path / "killed", tmp_path / "calm", atol=0)


def test_a_sharded_state_stops_on_sigterm_and_resumes_on_other_meshes(tmp_path, reference):
    process = launch(tmp_path / "moved", 100, devices=4, SHARD_THE_STATE="1")
    await_checkpoint(tmp_path / "moved", process)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert launch(tmp_path / "moved", 90, devices=2, SHARD_THE_STATE="1").wait(200) == 0
    assert launch(tmp_path / "moved", 100, devices=2, LAST_DEVICE="1").wait(200) == 0
    assert_same(tmp_path / "moved", reference, atol=1e-4)


def test_four_devices_match_one(tmp_path, reference):
    assert launch(tmp_path, 100, devices=4).wait(200) == 0
    assert_same(tmp_path, reference, atol=1e-4)


def test_two_processes_survive_a_kill_and_match_one(tmp_path, reference):
    pair = launch_pair(tmp_path, 100)
    try:
        await_checkpoint(tmp_path, pair[0])
        for process in reversed(pair):
            process.kill()
            process.wait()
        assert not (tmp_path / "result.safetensors").exists()
        pair = launch_pair(tmp_path, 100, SHARD_THE_STATE="1")
        assert [process.wait(200) for process in pair] == [0, 0]
    finally:
        for process in pair:
            process.kill()
    assert_same(tmp_path, reference, atol=1e-4)


def test_a_sigterm_before_distributed_training_begins_still_stops_it(tmp_path):
    pair = launch_pair(tmp_path, 100, SIGTERM_AT_START="1")
    try:
        assert [process.wait(200) for process in pair] == [128 + signal.SIGTERM] * 2
    finally:
        for process in pair:
            process.kill()
