"""`python -m benchmarks.gpu`, which runs at a small size where there is no GPU."""

import subprocess
import sys

import pytest

from tests.servers import HAS_GPU


@pytest.mark.deploy
@pytest.mark.skipif(HAS_GPU, reason="at full size it takes minutes")
def test_every_step_prints_its_rows():
    run = subprocess.run([sys.executable, "-m", "benchmarks.gpu"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    for row in ("match transformers", "MGAP", "stock gives", "every gate", "distinct settings"):
        assert row in run.stdout
