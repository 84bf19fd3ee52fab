"""Optimizer and scheduler factories shared by the resume tests."""

from functools import partial

import torch

STEP_SCHEDULER = partial(torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)


def make_adamw_factory(lr=0.01, **options):
    return partial(torch.optim.AdamW, lr=lr, **options)
