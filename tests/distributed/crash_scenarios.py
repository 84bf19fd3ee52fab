"""Fits in start_process processes that get SIGKILL. It prints one line per scenario that passes."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_cfg import PoolCheckpoint
from lightning_cfg.checkpoint.directory.listing import RunMetadata, find_best_checkpoint, find_last_checkpoint
from lightning_cfg.checkpoint.tensor_store import write_full_checkpoint
from lightning_cfg.errors import FolderError
from tests.distributed.saving_scenarios import run_scenarios
from tests.saving.support import (
    HookCallback,
    ScriptedRegressor,
    ShardedRegressor,
    list_names,
    read_checkpoint,
    run_fit,
)

FORK = multiprocessing.get_context("fork")


class PaddedRegressor(ScriptedRegressor):
    """Spends its time saving. `padding` always equals the step, which exposes a partly written file."""

    def __init__(self):
        super().__init__()
        self.register_buffer("padding", torch.zeros(500_000))
        self.register_buffer("constant", torch.ones(100_000))

    def on_train_batch_end(self, *_):
        self.padding.fill_(self.global_step)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0 if self.current_epoch % 3 == 2 else -float(self.current_epoch))


def fit_run(
    directory, *callbacks, epochs=-1, ckpt_path="last", model=PaddedRegressor, incremental=False, **options
):
    checkpoints = PoolCheckpoint(dirpath=directory, monitor="val_loss", incremental=incremental)
    return run_fit(checkpoints, *callbacks, epochs=epochs, ckpt_path=ckpt_path, model=model(), **options)


def start_process(action, *arguments, **options):
    process = FORK.Process(target=action, args=arguments, kwargs=options)
    process.start()
    return process


def verify_directory(directory):
    """Check that every checkpoint is complete, and return the step of the last one."""
    for path in Path(directory).glob("[!.]*.ckpt*"):
        write_full_checkpoint(path, "full.pt")  # Verifies checksums, and resolves incremental references.
        checkpoint = read_checkpoint("full.pt")
        assert checkpoint["state_dict"]["padding"].eq(checkpoint["global_step"]).all(), path
        assert path.stat().st_nlink == 1
    assert find_best_checkpoint(directory)
    return RunMetadata.read(find_last_checkpoint(directory)).step


def check_kills_at_random_times(kill_count=25, incremental=False):
    directory = f"random-{incremental}"
    generator, steps, interrupted_save_count = random.Random(0), [], 0
    fit_run(directory, epochs=1, incremental=incremental)
    for _ in range(kill_count):
        started = FORK.Semaphore(0)
        signal_start = HookCallback("on_train_start", lambda _, started=started: started.release())
        process = start_process(fit_run, directory, signal_start, incremental=incremental)
        assert started.acquire(timeout=120)
        time.sleep(generator.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        interrupted_save_count += any(Path(directory).rglob("*.partial"))
        steps.append(verify_directory(directory))
    assert steps == sorted(steps)
    trainer = fit_run(directory, epochs=steps[-1] // 4 + 2, incremental=incremental)
    assert trainer.global_step == verify_directory(directory) == steps[-1] + 8
    assert [path.name for path in Path(directory).rglob(".*")] == [".status.json"]
    print(f"{kill_count} kills, {interrupted_save_count} during a write, {steps[-1]} steps", file=sys.stderr)


def kill_at_file_operation(number, action):
    """Run ``action``, and kill the process just before its ``number``-th rename, link or removal."""
    changes = itertools.count()

    def audit_event(event, _):
        if event in ("os.rename", "os.link", "os.remove", "os.rmdir") and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit_event)
    action()


def kill_before_each_operation(prepare, action, check):
    for number in itertools.count():
        directory = f"{action.__name__}{number}"
        prepare(directory)
        process = start_process(kill_at_file_operation, number, lambda directory=directory: action(directory))
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        check(directory)
        if process.exitcode == 0:
            assert number > 1
            return


def check_kill_at_each_operation_of_save():
    def save_first(directory):
        fit_run(directory, epochs=1)

    def save_after_resume(directory):
        fit_run(directory, epochs=2)

    def check_resume(directory):
        assert fit_run(directory, epochs=3).global_step == verify_directory(directory) == 12

    def check_files_and_resume(directory):
        assert verify_directory(directory) in (4, 8)
        check_resume(directory)

    kill_before_each_operation(lambda _: None, save_first, check_resume)
    kill_before_each_operation(save_first, save_after_resume, check_files_and_resume)


def check_kill_at_each_operation_of_archiving():
    def archive_run(directory):
        stop = HookCallback("on_validation_start", lambda _: os._exit(0))
        run_fit(PoolCheckpoint(dirpath=directory, if_exists="archive"), stop)

    def check_archive(directory):
        run_fit(PoolCheckpoint(dirpath=directory, if_exists="archive"))
        (archived,) = Path(directory, "archive").iterdir()
        assert verify_directory(archived) == 8

    kill_before_each_operation(lambda directory: fit_run(directory, epochs=2), archive_run, check_archive)


def check_kill_between_renames_of_shards():
    def fit_sharded(directory, epochs):
        return fit_run(
            directory, epochs=epochs, model=ShardedRegressor, strategy=ModelParallelStrategy(1, 1), devices=1
        )

    def kill_between_renames():
        def audit_event(event, _):
            if event == "os.rename" and os.path.exists("shards/last.ckpt.replaced"):
                os.kill(os.getpid(), signal.SIGKILL)

        os.mkdir("shards")
        sys.addaudithook(audit_event)
        fit_sharded("shards", 2)

    def resume_run():
        assert fit_sharded("shards", 3).ckpt_path.endswith("last.ckpt.replaced")

    for action, status in [(kill_between_renames, -signal.SIGKILL), (resume_run, 0)]:
        process = start_process(action)
        process.join()
        assert process.exitcode == status
    assert RunMetadata.read("shards/last.ckpt").step == 12
    assert not [name for name in list_names("shards") if name.endswith((".replaced", ".partial"))]


def check_simultaneous_runs_have_one_winner(run_count=4):
    def start_run(directory):
        try:
            fit_run(directory, HookCallback("setup", lambda _: start.wait()), epochs=2, ckpt_path=None)
        except FolderError:
            os._exit(3)

    for attempt in range(3):
        start = FORK.Barrier(run_count)
        processes = [start_process(start_run, f"start_run{attempt}") for _ in range(run_count)]
        for process in processes:
            process.join()
        assert sorted(process.exitcode for process in processes) == [0] + [3] * (run_count - 1)
        assert verify_directory(f"start_run{attempt}") == 8


def check_surviving_worker_holds_no_lock():
    reader, writer = os.pipe()

    def fork_worker_and_die(_):
        ready = FORK.Semaphore(0)
        if os.fork() == 0:
            os.close(writer)
            ready.release()
            os.read(reader, 1)
            os._exit(0)
        ready.acquire()
        os.kill(os.getpid(), signal.SIGKILL)

    process = start_process(fit_run, "orphan", HookCallback("on_train_start", fork_worker_and_die))
    os.waitpid(process.pid, 0)
    assert fit_run("orphan", epochs=1).global_step == 4
    os.close(writer)


def check_kills_at_random_times_of_incremental_saves():
    check_kills_at_random_times(incremental=True)


SCENARIOS = [
    check_kills_at_random_times,
    check_kills_at_random_times_of_incremental_saves,
    check_kill_at_each_operation_of_save,
    check_kill_at_each_operation_of_archiving,
    check_kill_between_renames_of_shards,
    check_simultaneous_runs_have_one_winner,
    check_surviving_worker_holds_no_lock,
]

if __name__ == "__main__":
    run_scenarios(SCENARIOS)
