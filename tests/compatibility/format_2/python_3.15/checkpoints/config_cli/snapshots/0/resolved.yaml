seed_everything: 3
model:
  class_path: tests.compatibility.stored_models.Regressor
  init_args:
    lr: 0.01
data:
  class_path: tests.compatibility.stored_models.RegressionData
trainer:
  max_epochs: 1
  accelerator: cpu
  logger: false
  enable_progress_bar: false
checkpoint:
  dir: checkpoints/config_cli
  save_best: false
resume:
  strict: false
