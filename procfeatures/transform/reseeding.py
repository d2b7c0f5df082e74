"""The random generators that a user's code holds."""

import torch.utils.data

from procfeatures.compat.state import reseed
from procfeatures.hashing.digest import captured_by


class WorkerSeeds:
    """A `DataLoader` seeds the global generators. Those of a function would repeat in every worker and epoch."""

    def __init__(self) -> None:
        self._seed: int | None = None

    def reseed(self, function: object) -> None:
        worker = torch.utils.data.get_worker_info()
        if worker and worker.seed != self._seed:
            self._seed = worker.seed
            for number, generator in enumerate(captured_by(function).generators):
                reseed(generator, hash((worker.seed, number)) % 2**63)
