model:
  _target_: tests.compatibility.stored_models.Regressor
  lr: 0.02
  output_size: 2
  data_path: {_target_: pathlib.Path, _args_: [data/train]}
data: {_target_: tests.compatibility.stored_models.RegressionData, shuffle: true}
trainer:
  _target_: lightning.pytorch.trainer.trainer.Trainer
  accelerator: cpu
  devices: 1
  max_epochs: 2
  default_root_dir: /example
  enable_progress_bar: false
  enable_model_summary: false
  logger: false
  callbacks:
  - {_target_: lightning_cfg.callbacks.param_audit.ParamAudit, allow: null, max_rows: 12}
  - _target_: lightning_cfg.callbacks.freeze.Freeze
    match: [backbone, tied]
    unfreeze: [{epoch: 1, match: ['backbone[-1]', tied], lr_scale: 0.5, force: false}, {epoch: 3, match: null, lr_scale: null,
        force: false}]
    freeze_stats: true
  - {_target_: lightning_cfg.callbacks.hardware.Hardware, matmul_precision: auto, expect: null}
  - _target_: lightning_cfg.callbacks.snapshot.Snapshot
    cfg: {model: {lr: 0.02, output_size: 2}, tracking: {api_key: {_omitted_: a secret, instead: <redacted>}}, checkpoint: {
        dir: checkpoints/freeze_schedule, from_pretrained: checkpoints/multi_de-fr/last.ckpt, save_best: false}, freeze: {
        match: [backbone, tied], unfreeze: [{epoch: 1, match: ['backbone[-1]', tied], lr_scale: 0.5}, {epoch: 3}]}, language: de,
      resume: {strict: false}, corpus: de}
  - {_target_: lightning_cfg.callbacks.resume_guard.ResumeGuard, accept: [], strict: false, rename: null}
  - _target_: lightning_cfg.callbacks.pool_checkpoint.PoolCheckpoint
    cfg: {model: {lr: 0.02, output_size: 2}, tracking: {api_key: {_omitted_: a secret, instead: <redacted>}}, checkpoint: {
        dir: checkpoints/freeze_schedule, from_pretrained: checkpoints/multi_de-fr/last.ckpt, save_best: false}, freeze: {
        match: [backbone, tied], unfreeze: [{epoch: 1, match: ['backbone[-1]', tied], lr_scale: 0.5}, {epoch: 3}]}, language: de,
      resume: {strict: false}, corpus: de}
optimizers:
- _target_: torch.optim.SGD
  _partial_: true
  lr: 0.02
  momentum: 0.9
  dampening: 0
  weight_decay: 0
  nesterov: false
  maximize: false
  foreach: null
  differentiable: false
  fused: null
