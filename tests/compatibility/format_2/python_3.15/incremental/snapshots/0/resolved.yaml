checkpoint:
  dir: incremental
  incremental: true
  every_n_train_steps: 2
  save_top_k: 0
resume:
  strict: true
