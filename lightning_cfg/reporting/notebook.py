"""The public ``read_snapshot``, whose result a notebook displays as the HTML report."""

from lightning_cfg.checkpoint import record
from lightning_cfg.utils.filesystem import PathLike


class DisplayableRunRecord(record.RunRecord):
    """A ``RunRecord`` that implements IPython's HTML display protocol."""

    def _repr_html_(self) -> str:
        from lightning_cfg.reporting.html.page import render_inline  # Imported on use: it needs Jinja2.

        return render_inline(self)


def read_snapshot(path: PathLike) -> DisplayableRunRecord:
    """Read what a checkpoint records about its run, without reading weights or importing torch.

    Args:
        path: The path or URL of a checkpoint, or of a run directory for its last checkpoint.

    Returns:
        The record, with ``config``, ``origins``, ``environment``, ``recipe``, ``hyper_parameters``,
        ``epoch`` and ``global_step``. A notebook displays it as the HTML report.

    Raises:
        CheckpointError: The checkpoint is missing, corrupt or in a newer format.

    Example:
        >>> read_snapshot("runs/baseline").config["model"]["lr"]
        0.001
    """
    run_record = record.read_snapshot(path)
    return DisplayableRunRecord(run_record.name, run_record.contents)
