"""The reasons why a resume is not exact. Checkpoints store the codes, each with the text of one detail."""

from collections.abc import Mapping

from lightning_cfg.checkpoint.compare import Change
from lightning_cfg.resume.change_policy import INCIDENTAL, INEXACT
from lightning_cfg.utils.key_paths import parse_path

#: The detail of each reason, by code.
type InexactReasons = dict[str, str]

_MESSAGES = {
    "attributes": "training changed attributes that cannot be stored: {}",
    "data_order": "the rest of the epoch has the samples not yet consumed, in other batches ({})",
    "data_position": "the rest of the epoch may repeat or skip samples ({})",
    "format_1": "the checkpoint has format 1, so {}",
    "gradients": "the gradients of the unfinished accumulation are lost ({})",
    "hooks": "on_train_batch_end of {} had not run for the last batch, and is skipped",
    "metrics": "metrics logged with sync_dist_group lack the batches before the checkpoint{}",
    "ranks": "the checkpoint has the state of {} ranks",
    "save_point": "the checkpoint was saved {}",
    "stop_hooks": "hooks changed {} when the fit stopped in the middle of an epoch",
    "workers": "random numbers in loader workers differ for the rest of the epoch ({})",
}


def make_inexact_changes(reasons: Mapping[str, str]) -> list[Change]:
    """Return a change for each reason. ``strict`` refuses all of them but the format, which no user chose."""
    return [
        Change(
            INCIDENTAL if code == "format_1" else INEXACT,
            f"inexact.{code}",
            None,
            _MESSAGES[code].format(detail),
        )
        for code, detail in reasons.items()
    ]


def is_inexact_change(change: Change) -> bool:
    """Return whether ``make_inexact_changes`` made ``change``."""
    return parse_path(change.path)[0] == INEXACT
