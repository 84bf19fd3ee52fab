model: {_target_: tests.compatibility.stored_models.ShardedRegressor}
data: {_target_: tests.compatibility.stored_models.RegressionData, shuffle: true}
trainer:
  _target_: lightning.pytorch.trainer.trainer.Trainer
  accelerator: cpu
  devices: 2
  strategy:
    _target_: lightning.pytorch.strategies.model_parallel.ModelParallelStrategy
    data_parallel_size: 2
    tensor_parallel_size: 1
    save_distributed_checkpoint: true
    process_group_backend: gloo
    timeout: {_target_: datetime.timedelta, _args_: [0, 1800, 0]}
  max_epochs: 1
  limit_val_batches: 0
  default_root_dir: /example
  enable_progress_bar: false
  enable_model_summary: false
  logger: false
  callbacks:
  - {_target_: lightning_cfg.callbacks.param_audit.ParamAudit, allow: null, max_rows: 12}
  - {_target_: lightning_cfg.callbacks.hardware.Hardware, matmul_precision: auto, expect: null}
  - _target_: lightning_cfg.callbacks.snapshot.Snapshot
    cfg: {checkpoint: {dir: checkpoints/sharded, save_best: false}, resume: {strict: false}}
  - {_target_: lightning_cfg.callbacks.resume_guard.ResumeGuard, accept: [], strict: false, rename: null}
  - _target_: lightning_cfg.callbacks.pool_checkpoint.PoolCheckpoint
    cfg: {checkpoint: {dir: checkpoints/sharded, save_best: false}, resume: {strict: false}}
optimizers:
- _target_: torch.optim.AdamW
  _partial_: true
  lr: 0.01
  betas: {_target_: builtins.tuple, _args_: [[0.9, 0.999]]}
  eps: 1.0e-08
  weight_decay: 0.01
  amsgrad: false
  maximize: false
  foreach: null
  capturable: false
  differentiable: false
  fused: null
