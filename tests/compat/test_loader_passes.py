import os

import torch
from torch.utils.data import DataLoader

from procfeatures.compat.torch_loader import current_pass


def test_only_the_workers_of_one_pass_share_its_name():
    loader = DataLoader(range(4), num_workers=2, collate_fn=lambda _: tuple(current_pass()))
    passes = []
    for _ in range(2):
        torch.manual_seed(0)
        (name,) = set(loader)
        passes.append(name)
    assert passes[0] != passes[1] and passes[0][0] == os.getpid()
    assert current_pass() is None
