"""Write `format_<n>/python_<version>/` with the installed lightning_cfg, once for each new format.

    <python of that environment> tests/compatibility/generate_fixtures.py <n>

Format 1 was written by commit 0365d6b. A later release never regenerates the files of an earlier format.
A checkpoint records its absolute directory, so training runs in `/example`, which must not exist yet.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

WORKING_DIRECTORY = Path("/example")
CONFIG_FILES = {
    "base.yaml": """\
model: {lr: 0.05}
tracking: {api_key: example-key-0123456789}
""",
    "pool.yaml": """\
extends: base.yaml
pretrain_languages: [de, fr]
checkpoint:
  dir: checkpoints/${language}
  filename: "${corpus}-{epoch}"
  monitor: val_loss
  save_top_k: 2
""",
    "freeze_schedule.yaml": """\
extends: base.yaml
model: {lr: 0.02, output_size: 2}
checkpoint:
  dir: checkpoints/freeze_schedule
  from_pretrained: checkpoints/multi_de-fr/last.ckpt
  save_best: false
freeze:
  match: [backbone, tied]
  unfreeze:
    - {epoch: 1, match: ["backbone[-1]", tied], lr_scale: 0.5}
    - {epoch: 3}
""",
    "config_cli.yaml": """\
seed_everything: 3
model: {class_path: tests.compatibility.stored_models.Regressor, init_args: {lr: 0.01}}
data: {class_path: tests.compatibility.stored_models.RegressionData}
trainer: {max_epochs: 1, accelerator: cpu, logger: false, enable_progress_bar: false}
checkpoint: {dir: checkpoints/config_cli, save_best: false}
""",
}


def write_expected(name, data):
    Path(f"expected/{name}.json").write_text(json.dumps(data, ensure_ascii=False) + "\n")


def run_stage(stage):
    """Run one stage in the working directory. Each has its own process, since FSDP2 starts a second rank."""
    import lightning_cfg as lc
    from tests.compatibility import scenarios, stored_models

    if stage == "read":
        write_expected("commands", {line: scenarios.run_json_command(line) for line in scenarios.COMMANDS})
        lc.to_yaml(stored_models.make_values(), "objects/values.yaml")
        lc.to_yaml(lc.load(scenarios.RUN_DIRECTORIES["pool"]), "objects/model.yaml")
        return
    if stage == "incremental":
        write_expected("incremental.saved", scenarios.summarize_fit(scenarios.fit_incremental(6)))
        uninterrupted = scenarios.fit_incremental(12, "uninterrupted")
        write_expected("incremental.resumed", scenarios.summarize_fit(uninterrupted))
        shutil.rmtree("uninterrupted")
        return
    resume = stage.startswith("resume")
    fits = {"sharded": scenarios.fit_sharded} if "sharded" in stage else scenarios.SINGLE_PROCESS_SCENARIOS
    # The pool is resumed last, so that the others see its checkpoint as it is stored.
    for name, fit in reversed(fits.items()) if resume else fits.items():
        trainer = fit(resume=resume, strict=resume)
        summary = scenarios.summarize_fit(trainer)
        summary["outputs"] = trainer.lightning_module.eval()(scenarios.INPUTS).tolist()
        if trainer.is_global_zero:
            write_expected(f"{name}.{'resumed' if resume else 'saved'}", summary)


def launch_stages(*stages):
    environment = {"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    for stage in stages:
        command = [sys.executable, "-B", "-m", "tests.compatibility.generate_fixtures", stage]
        subprocess.run(command, cwd=WORKING_DIRECTORY, env=environment, check=True)


def generate_fixtures(format_version):
    source_directory = Path(__file__).resolve().parent
    output_directory = (
        source_directory / f"format_{format_version}" / "python_{}.{}".format(*sys.version_info)
    )
    WORKING_DIRECTORY.mkdir()
    try:
        ignore = shutil.ignore_patterns("format_*", "__pycache__")
        shutil.copytree(source_directory, WORKING_DIRECTORY / "tests/compatibility", ignore=ignore)
        for directory in ("expected", "objects"):
            (WORKING_DIRECTORY / directory).mkdir()
        (WORKING_DIRECTORY / "tests/__init__.py").touch()
        for name, text in CONFIG_FILES.items():
            (WORKING_DIRECTORY / name).write_text(text)
        launch_stages("train", "train_sharded", "read")
        if format_version >= 2:
            launch_stages("incremental")
        shutil.copytree(WORKING_DIRECTORY, output_directory, ignore=shutil.ignore_patterns("tests"))
        launch_stages("resume", "resume_sharded")
        shutil.copytree(WORKING_DIRECTORY / "expected", output_directory / "expected", dirs_exist_ok=True)
    finally:
        shutil.rmtree(WORKING_DIRECTORY)


if __name__ == "__main__":
    if sys.argv[1].isdecimal():
        generate_fixtures(int(sys.argv[1]))
    else:
        run_stage(sys.argv[1])
