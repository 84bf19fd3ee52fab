checkpoint:
  dir: checkpoints/sharded
  save_best: false
resume:
  strict: false
