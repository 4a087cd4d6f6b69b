import os
import subprocess
import sys
import time

import pytest

import stayput


@pytest.fixture(scope="module")
def job():
    """One job for a file's tests."""
    with stayput.init(num_cpus=2, resources={"disk": 1}, namespace="tests"):
        yield


@pytest.fixture
def until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait


@pytest.fixture
def run(tmp_path):
    """Runs a script in a folder of its own, and gives all that it prints."""

    def run(script, *before, env=None):
        (tmp_path / "script.py").write_text(script)
        done = subprocess.run(
            [sys.executable, *before, "script.py"],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run
