import pytest
from support import scripts


def _shared(value):
    return pytest.fixture(lambda: value, scope="session")


scripts_folder = _shared(scripts.SCRIPTS)
steps = _shared(scripts.STEPS)
tiny_sizes = _shared(scripts.TINY)
usage_error = _shared(scripts.UsageError)
load_script = _shared(scripts.script)
flags = _shared(scripts.flags)
run = _shared(scripts.run)
stock_losses = _shared(scripts.stock_losses)
save = _shared(scripts.save)
write_lines = _shared(scripts.write_lines)
