"""The rows of the fit summary that describe a resume."""

import os

from rich.console import RenderableType

from lightning_cfg.resume.change_policy import remove_duplicate_changes
from lightning_cfg.resume.controller import ResumeController
from lightning_cfg.resume.inexact import is_inexact_change
from lightning_cfg.resume.messages import format_change_lines
from lightning_cfg.utils.filesystem import strip_credentials
from lightning_cfg.utils.terminal import make_text

_MAX_LINES = 8


def make_resume_rows(controller: ResumeController) -> dict[str, RenderableType]:
    """Return the rows by label, or none if the fit resumes nothing."""
    if controller.checkpoint_path is None:
        return {}
    saved, review = controller.saved_section, controller.review
    row = make_text(os.path.basename(strip_credentials(controller.checkpoint_path).rstrip("/")))
    if not saved:
        return {"Resume": row.append(make_text(" · unchecked, as no ResumeGuard wrote it", "yellow"))}
    row.append(make_text(f" · step {saved['step']:,}"))
    if saved["rank_count"] >= controller.trainer.world_size:
        row.append(make_text(" · random state restored"))
    rows: dict[str, RenderableType] = {"Resume": row}
    changes = remove_duplicate_changes([*review.accepted, *review.listed])
    paths = {change.path for change in changes if not is_inexact_change(change)}
    for label, group in (("Accepted", review.accepted), ("Changed", review.listed)):
        if lines := format_change_lines([change for change in group if change.path in paths], _MAX_LINES):
            rows[label] = make_text("\n".join(lines))
    if reasons := [str(change.new) for change in changes if is_inexact_change(change)]:
        rows["Not exact"] = make_text("\n".join(reasons), "yellow")
    return rows
