"""Compare resumes from the end of an epoch with the uninterrupted run."""

from lightning.pytorch.callbacks import ModelCheckpoint

from tests.resume.support import StochasticModel, get_weights, run_fit, seed_generators

SAVE_POINTS = {
    "epoch end": {"save_on_train_epoch_end": True},
    "validation end": {"save_on_train_epoch_end": False},
    "last batch": {"every_n_train_steps": 4},
}


def summarize_fit(trainer):
    loop = trainer.fit_loop.state_dict()
    counters = [loop[key] for key in ("epoch_progress", "epoch_loop.batch_progress", "epoch_loop.state_dict")]
    schedules = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return get_weights(trainer), trainer.global_step, counters, schedules


def check_epoch_end_resumes(
    model=StochasticModel, saver=ModelCheckpoint, saves="epoch end", extra=list, data=dict, **options
):
    """Assert that a resume after the first epoch, and another after the second, change nothing."""

    def run_attempt(directory, checkpoint_path):
        seed_generators(0 if checkpoint_path is None else 1)
        saving = saver(dirpath=directory, filename="{step}", save_top_k=-1, **SAVE_POINTS[saves])
        settings = {"epochs": 3, **data(), **options}
        return summarize_fit(run_fit(model(), saving, *extra(), resume=checkpoint_path, **settings))

    expected = run_attempt("run", None)
    assert run_attempt("second", "run/step=4.ckpt") == expected
    assert run_attempt("third", "second/step=8.ckpt") == expected
