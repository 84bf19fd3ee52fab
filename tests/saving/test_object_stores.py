import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_cfg import PoolCheckpoint
from lightning_cfg.checkpoint.directory.lease import DirectoryLease
from lightning_cfg.checkpoint.directory.listing import find_best_checkpoint, find_last_checkpoint
from lightning_cfg.checkpoint.directory.ownership import DirectoryRequest
from lightning_cfg.checkpoint.writer import write_checkpoint
from lightning_cfg.errors import ConfigError, FolderError
from tests.saving.support import HookCallback, ScriptedRegressor, list_names, read_checkpoint, run_fit
from tests.support import make_loader, make_trainer, run_python

pytest_plugins = ["tests.s3"]


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "memory"])
def directory(request):
    root = request.getfixturevalue("bucket") if request.param == "s3" else f"memory://{uuid.uuid4().hex}"
    return f"{root}/ck"


def make_callback(directory, **options):
    return PoolCheckpoint({"checkpoint": {"dir": directory, "monitor": "val_loss", **options}})


def read_objects(directory):
    filesystem, inner = fsspec.core.url_to_fs(directory)
    filesystem.invalidate_cache()
    return {
        path.removeprefix(f"{inner}/"): filesystem.cat_file(path)
        for path in filesystem.find(inner)
        if not path.endswith(".status.json")
    }


def read_remote_checkpoint(url):
    with fsspec.open(url) as stream:
        return read_checkpoint(stream)


@pytest.mark.filterwarnings("ignore:.*no last checkpoint available")
def test_remote_directory_supports_resume_best_archive(directory):
    run_fit(make_callback(directory, filename="[a]{epoch}"), ckpt_path="last")
    assert (
        run_fit(make_callback(directory, filename="[a]{epoch}"), epochs=3, ckpt_path="last").ckpt_path
        == f"{directory}/last.ckpt"
    )
    assert sorted(read_objects(directory)) == ["[a]epoch=1.ckpt", "last.ckpt", "last.ckpt.resumed"]
    assert read_remote_checkpoint(find_last_checkpoint(directory))["global_step"] == 12

    evaluator = make_trainer(make_callback(directory))
    evaluator.validate(ScriptedRegressor(), make_loader(), ckpt_path="best", verbose=False)
    assert evaluator.ckpt_path == find_best_checkpoint(directory) == f"{directory}/[a]epoch=1.ckpt"

    with fsspec.open(f"{directory}/snapshots/0/config.yaml", "wb") as stream:
        stream.write(b"{}")
    before = read_objects(directory)
    with pytest.raises(FolderError):
        run_fit(make_callback(directory))
    run_fit(make_callback(f"{directory}/de"))
    run_fit(make_callback(directory, if_exists="archive"))
    assert {
        name.split("/", 1)[1]: data for name, data in read_objects(f"{directory}/archive").items()
    } == before
    assert "de/last.ckpt" in read_objects(directory)
    assert "snapshots/0/config.yaml" not in read_objects(directory)
    assert list_names(".") == []


def test_remote_resume_keeps_source_files(directory):
    run_fit(make_callback(directory))
    before = read_objects(directory)
    run_fit(make_callback(f"{directory}-fork"), epochs=2, ckpt_path=f"{directory}/last.ckpt")
    assert read_objects(directory) == before
    run_fit(make_callback(directory), epochs=2, ckpt_path=f"{directory}/epoch=0-step=4.ckpt")
    assert read_objects(directory)["epoch=0-step=4.ckpt"] == before["epoch=0-step=4.ckpt"]


def test_remote_concurrent_fits_slower_raises(directory):
    with pytest.raises(FolderError, match="since this one started"):
        run_fit(
            make_callback(directory),
            HookCallback("on_train_start", lambda _: run_fit(make_callback(directory), epochs=2)),
        )
    assert read_remote_checkpoint(f"{directory}/last.ckpt")["epoch"] == 1


def test_lease_simultaneous_first_writes_one_succeeds(directory):
    def try_first_write(lease):
        barrier.wait()
        try:
            lease.prepare_write()
        except FolderError:
            return False
        return True

    for attempt in range(4):
        request = DirectoryRequest(f"{directory}{attempt}")
        *racing, late = (DirectoryLease([request]) for _ in range(4))
        barrier = threading.Barrier(len(racing))
        with ThreadPoolExecutor(len(racing)) as threads:
            winners = sum(threads.map(try_first_write, racing))
        barrier = threading.Barrier(1)
        assert winners + try_first_write(late) == 1


def test_remote_second_resume_stops_first(directory):
    run_fit(make_callback(directory))
    second_resume = HookCallback(
        "on_train_epoch_end", lambda _: run_fit(make_callback(directory), epochs=4, ckpt_path="last")
    )
    with pytest.raises(FolderError, match="since this one started"):
        run_fit(make_callback(directory, save_on_exception=True), second_resume, epochs=2, ckpt_path="last")
    assert read_remote_checkpoint(f"{directory}/last.ckpt")["global_step"] == 16
    assert not [name for name in read_objects(directory) if name.startswith(".")]


@pytest.mark.slow
def test_write_checkpoint_failed_upload_keeps_previous_object(bucket, monkeypatch):
    import s3fs

    weights = torch.rand(15_000_000)  # More than one part.
    write_checkpoint({"weights": weights}, f"{bucket}/a.ckpt")
    call = s3fs.S3File._call_s3

    def lose_second_part(self, method, *arguments, **options):
        if options.get("PartNumber") == 2:
            raise ConnectionResetError
        return call(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3File, "_call_s3", lose_second_part)
    with pytest.raises(ConnectionResetError):
        write_checkpoint({"weights": -weights}, f"{bucket}/a.ckpt")
    assert read_remote_checkpoint(f"{bucket}/a.ckpt")["weights"].equal(weights)
    assert fsspec.filesystem("s3").list_multipart_uploads(bucket.removeprefix("s3://")) == []


@pytest.mark.slow
def test_bucket_new_process_resumes(bucket):
    run_fit(make_callback(bucket))
    script = "from tests.saving.test_object_stores import *;"
    script += "run_fit(make_callback({!r}), epochs=2, ckpt_path='last')"
    run_python("-c", script.format(bucket))
    assert run_fit(make_callback(bucket), epochs=3, ckpt_path="last").global_step == 12
    assert read_remote_checkpoint(f"{bucket}/last.ckpt.resumed")["epoch"] == 1


def test_url_password_is_not_stored(capsys):
    directory = f"memory://me:hunter2@{uuid.uuid4().hex}/ck"
    run_fit(make_callback(directory))
    run_fit(make_callback(directory), epochs=2, ckpt_path="last")
    with pytest.raises(FolderError) as raised:
        run_fit(make_callback(directory))
    assert sorted(read_objects(directory)) == ["epoch=1-step=8.ckpt", "last.ckpt", "last.ckpt.resumed"]
    assert b"hunter2" not in b"".join(read_objects(directory).values())
    assert "hunter2" not in str(raised.value) + capsys.readouterr().out


def test_sharding_strategy_url_raises():
    trainer = make_trainer(
        callback := make_callback("memory://shards"), strategy=ModelParallelStrategy(1, 1), devices=1
    )
    with pytest.raises(ConfigError, match="local paths only"):
        callback.setup(trainer, ScriptedRegressor(), "fit")
