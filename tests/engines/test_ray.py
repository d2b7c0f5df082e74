"""engine="ray"."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from procfeatures import ProcFeaturesError, map_with_processor

LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.argv[1], sys.argv[1:])
"""


def loopback_only():
    """A command prefix that gives a network with nothing but loopback, where the user may create one."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        prefix = ["unshare", flags, sys.executable, "-c", LOOPBACK_UP]
        if subprocess.run([*prefix, sys.executable, "-c", ""], capture_output=True).returncode == 0:
            return prefix
    return []


@pytest.mark.slow
def test_a_two_node_cluster(environment):
    # Without these settings a starting Ray queries cloud metadata addresses and looks for an outward address.
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HF_HUB_OFFLINE": "1"}
        variables = environment(HOME=home, RAY_TMPDIR=home, **quiet)
        variables.pop("RAY_ADDRESS", None)
        cases = Path(__file__).with_name("ray_cases.py")
        command = [
            *loopback_only(),
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            cases,
        ]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def test_without_a_connection(bert, monkeypatch, text_dataset):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(ProcFeaturesError, match=r"ray\.init.*RAY_ADDRESS"):
        map_with_processor(text_dataset(), bert, engine="ray")


def test_without_ray(bert, monkeypatch, text_dataset):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ProcFeaturesError, match='"ray" extra'):
        map_with_processor(text_dataset(), bert, engine="ray")
