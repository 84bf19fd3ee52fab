model:
  _target_: tests.compatibility.stored_models.Regressor
  lr: 0.05
  output_size: 1
  data_path: {_target_: pathlib.Path, _args_: [data/train]}
data: {_target_: tests.compatibility.stored_models.RegressionData, shuffle: true}
trainer:
  _target_: lightning.pytorch.trainer.trainer.Trainer
  accelerator: cpu
  devices: 1
  max_epochs: 3
  default_root_dir: /example
  enable_progress_bar: false
  enable_model_summary: false
  logger: false
  callbacks:
  - {_target_: lightning_cfg.callbacks.param_audit.ParamAudit, allow: null, max_rows: 12}
  - {_target_: lightning_cfg.callbacks.hardware.Hardware, matmul_precision: auto, expect: null}
  - _target_: lightning_cfg.callbacks.snapshot.Snapshot
    cfg: {model: {lr: 0.05}, tracking: {api_key: {_omitted_: a secret, instead: <redacted>}}, pretrain_languages: [de, fr],
      checkpoint: {dir: checkpoints/multi_de-fr, filename: 'multi_de-fr-{epoch}', monitor: val_loss, save_top_k: 2}, language: de,
      resume: {accept: [lr]}, corpus: multi_de-fr}
  - _target_: lightning_cfg.callbacks.resume_guard.ResumeGuard
    accept: [lr]
    strict: false
    rename: null
  - _target_: lightning_cfg.callbacks.pool_checkpoint.PoolCheckpoint
    cfg: {model: {lr: 0.05}, tracking: {api_key: {_omitted_: a secret, instead: <redacted>}}, pretrain_languages: [de, fr],
      checkpoint: {dir: checkpoints/multi_de-fr, filename: 'multi_de-fr-{epoch}', monitor: val_loss, save_top_k: 2}, language: de,
      resume: {accept: [lr]}, corpus: multi_de-fr}
optimizers:
- _target_: torch.optim.SGD
  _partial_: true
  lr: 0.05
  momentum: 0.9
  dampening: 0
  weight_decay: 0
  nesterov: false
  maximize: false
  foreach: null
  differentiable: false
  fused: null
