"""Describe a freeze schedule in the fit summary."""

from lightning_cfg.errors import format_name_list
from lightning_cfg.freezing.controller import FreezeController
from lightning_cfg.freezing.schedule import Stage

_MAX_STAGE_LINES = 3


def make_freeze_rows(controller: FreezeController) -> dict[str, str]:
    """Return the summary's rows by label."""
    plan = controller.plan
    rows = {"Frozen": str(controller.match)}
    if norm_count := sum(target.path in plan.selected_paths for target in controller.targets.statistics):
        rows["Frozen"] += f" · statistics of {norm_count:,} norm layer{'s' if norm_count > 1 else ''}"
    if lines := [_format_stage(stage, controller) for stage in controller.stages]:
        if len(lines) > _MAX_STAGE_LINES:
            lines[_MAX_STAGE_LINES:] = [f"then {len(lines) - _MAX_STAGE_LINES} more"]
        rows["Unfreeze"] = "\n".join(lines)
    if plan.ties:
        rows["Tied"] = format_name_list(plan.ties, 2)
    return rows


def _format_stage(stage: Stage, controller: FreezeController) -> str:
    status = " (reached)" if stage in controller.started_stages else ""
    parts = [f"{stage}{status}: {stage.match or controller.match}"]
    if stage.lr_scale is not None:
        parts.append(f"lr x {stage.lr_scale:g}")
    if skipped_count := len(controller.plan.skipped_by_stage[stage]):
        parts.append(f"except {skipped_count:,} that the model froze")
    return " · ".join(parts)
