"""Running programs as a user would, in a process of their own."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def script(folder, code, name="job.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(code))
    return path


def environment(**more):
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **more}


def run_python(path, *arguments, check=True, **variables):
    command = [sys.executable, str(path), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=Path(path).parent, env=environment(**variables), capture_output=True, text=True, timeout=300
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done
