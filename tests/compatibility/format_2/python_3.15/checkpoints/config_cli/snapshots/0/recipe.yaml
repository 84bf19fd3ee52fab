model:
  _target_: tests.compatibility.stored_models.Regressor
  lr: 0.01
  output_size: 1
  data_path: data/train
data: {_target_: tests.compatibility.stored_models.RegressionData, shuffle: true}
trainer:
  _target_: lightning.pytorch.trainer.trainer.Trainer
  accelerator: cpu
  devices: 1
  max_epochs: 1
  default_root_dir: /example
  enable_progress_bar: false
  logger: false
  callbacks:
  - {_target_: lightning_cfg.callbacks.param_audit.ParamAudit, allow: null, max_rows: 12}
  - {_target_: lightning_cfg.callbacks.hardware.Hardware, matmul_precision: auto, expect: null}
  - _target_: lightning_cfg.callbacks.snapshot.Snapshot
    cfg: {seed_everything: 3, model: {_dict_: {class_path: tests.compatibility.stored_models.Regressor, init_args: {lr: 0.01}}},
      data: {_dict_: {class_path: tests.compatibility.stored_models.RegressionData}}, trainer: {max_epochs: 1, accelerator: cpu,
        logger: false, enable_progress_bar: false}, checkpoint: {dir: checkpoints/config_cli, save_best: false}, resume: {
        strict: false}}
  - {_target_: lightning_cfg.callbacks.resume_guard.ResumeGuard, accept: [], strict: false, rename: null}
  - _target_: lightning_cfg.callbacks.pool_checkpoint.PoolCheckpoint
    cfg: {seed_everything: 3, model: {_dict_: {class_path: tests.compatibility.stored_models.Regressor, init_args: {lr: 0.01}}},
      data: {_dict_: {class_path: tests.compatibility.stored_models.RegressionData}}, trainer: {max_epochs: 1, accelerator: cpu,
        logger: false, enable_progress_bar: false}, checkpoint: {dir: checkpoints/config_cli, save_best: false}, resume: {
        strict: false}}
optimizers:
- _target_: torch.optim.SGD
  _partial_: true
  lr: 0.01
  momentum: 0.9
  dampening: 0
  weight_decay: 0
  nesterov: false
  maximize: false
  foreach: null
  differentiable: false
  fused: null
