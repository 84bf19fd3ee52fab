versions:
  python: '3.11.7'
  lightning: '2.6.6'
  lightning_cfg: '0.2.0'
  torch: 2.13.0+cu130
platform: Linux x86_64
git: null
seed: 0
command:
- /example/tests/compatibility/generate_format_1.py
- train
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
