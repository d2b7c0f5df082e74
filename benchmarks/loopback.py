"""Keeping Ray on loopback. Left alone, it queries cloud metadata addresses and looks for an outward address."""

import os
import shutil
import subprocess
import sys
from pathlib import Path


def confine(command: list[str], environment: dict[str, str], home: Path) -> tuple[list[str], dict[str, str]]:
    """The command and environment for a process that starts Ray with `include_dashboard=False`."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # With this file, Ray does not ask which cloud it is on.
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    settings = {
        "HOME": str(home),
        "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface")),
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    return _namespace() + command, environment | settings


def _namespace() -> list[str]:
    """A prefix that runs a command in a network namespace with only loopback, where the user may create one."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        prefix = ["unshare", flags, "sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    print("Cannot create a network namespace, so only its settings keep Ray on loopback.", file=sys.stderr)
    return []
