run_dir: /example/run
seed: 0
data:
  train:
  - /example/folder
  - /example/shards
  workers: 0
  lanes: 4
  skip_shards: []
  cache_dir: null
  cache_size: 100000000000
  retries: 6
  stall_seconds: 30.0
views:
  size: 16
  min_scale: 0.3
  flip: 0.5
  vertical_flip: 0.0
  quarter_turns: false
  jitter:
  - 0.4
  - 0.4
  - 0.2
  - 0.1
  jitter_probability: 0.8
  grey: 0.2
  blur:
  - 0.5
  - 0.5
  solarize:
  - 0.0
  - 0.2
  small_crops: 0
  small_size: null
  small_min_scale: 0.05
  mean: null
  std: null
model:
  backbone: tests.rigs.plugins:Small
  args: {}
  init: null
  init_prefix: null
  freeze_batch_norm: false
  freeze_patch_embedding: false
method:
  name: byol
  hidden_dim: 16
  out_dim: 8
  teacher_momentum: 0.99
optim:
  name: adamw
  lr: 0.001
  lr_scaling: none
  final_lr: 0.0
  warmup_epochs: null
  weight_decay: 0.0001
  final_weight_decay: null
  decay_1d: false
  momentum: 0.9
  trust: 0.001
  clip_grad_norm: null
  layer_decay: 1.0
  freeze_backbone_epochs: 0.0
train:
  batch_size: 4
  chunk_size: null
  epochs: 100.0
  steps: 6
  branch_from: null
  precision: fp64
  compile: auto
  timeout: 600.0
checkpoint:
  every_steps: null
  every_minutes: 10.0
  keep: 2
  milestones: 0
eval:
  train:
  - /example/shards
  test:
  - /example/folder
  label_field: null
  every_epochs: 1.0
  k: 3
  fit: crop
  batch_size: 128
  probe_epochs: 30
  focal_gamma: 0.0
  part_size: 4096
log:
  every_steps: 1
  sample_keys: true
  health: true
  pictures: false
  profile_at_step: null
wandb:
  mode: disabled
  project: dist-ssl
  entity: null
  name: null
  group: null
  tags: []
  images: false
  artifact: false
