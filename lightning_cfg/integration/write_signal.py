"""Let the other ranks wait for rank zero's background write, without a collective."""

import secrets
from contextlib import suppress

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_cfg.checkpoint.pending_writes import pending_writes
from lightning_cfg.integration.collectives import is_distributed


class WriteSignal:
    """A process group store key that rank zero sets when its write ends. Create it on all ranks."""

    def __init__(self, trainer: Trainer) -> None:
        self._key = trainer.strategy.broadcast(f"lightning_cfg/write/{secrets.token_hex(8)}")
        self._is_sender = trainer.is_global_zero
        self._store = (
            dist.group.WORLD.get_group_store() if is_distributed(trainer) and dist.group.WORLD else None
        )

    def start_waiting(self) -> None:
        """Make this process's readers wait for the key. Call once rank zero has queued its write."""
        if not self._is_sender:
            pending_writes.add(self._wait_for_key)

    def send(self) -> None:
        """Set the key, on rank zero."""
        if self._store is not None and self._is_sender:
            self._store.set(self._key, "done")

    def close(self) -> None:
        """Stop waiting. The key stays set, since a rank that is handling an exception may still read it."""
        pending_writes.discard(self._wait_for_key)

    def _wait_for_key(self) -> None:
        if self._store is not None:
            with suppress(dist.DistError):  # Rank zero has exited, which the next collective reports.
                self._store.wait([self._key])
