versions:
  python: '3.15.1'
  lightning: '2.6.6'
  lightning_cfg: '0.3.0'
  torch: 2.16.0+cu132
platform: Linux x86_64
git: null
seed: 4
command:
- /example/tests/compatibility/generate_fixtures.py
- incremental
hardware:
  accelerator: cpu
  devices: 1
  device_names:
  - x86_64
  nodes: 1
  strategy: SingleDeviceStrategy
  precision: 32-true
  matmul_precision: high
  cudnn_tf32: true
