run_dir: /example/run
seed: 0
data:
  train:
  - /example/shards
  member: null
  label_field: null
  text_field: null
  mask_field: null
  mask_classes: null
  pairs: false
  tile: null
  tile_stride: null
  tile_level: 0
  keep_blank: false
  bands:
  - 0
  - 0
  - 0
  value_range: per_file
  no_data: null
  allow_flat: false
  as_photos: false
  workers: 0
  lanes: 4
  skip_shards: []
  max_bad_share: 0.01
  cache_dir: null
  cache_size: 100000000000
  retries: 6
  stall_seconds: 30.0
views:
  size: 16
  main_crops: 1
  start_size: null
  min_scale: 0.3
  flip: 0.5
  vertical_flip: 0.0
  quarter_turns: false
  jitter:
  - 0.0
  - 0.0
  - 0.0
  - 0.0
  jitter_probability: 0.8
  grey: 0.0
  colour: auto
  blur:
  - 0.5
  - 0.5
  solarize:
  - 0.0
  - 0.0
  small_crops: 0
  small_size: null
  small_min_scale: 0.05
  token_drop: 0.0
  mean: null
  std: null
  transform: null
model:
  backbone: tests.rigs.plugins:Small
  args: {}
  init: null
  init_prefix: null
  zero_init_residual: false
  freeze_batch_norm: false
  freeze_patch_embedding: false
  grad_checkpointing: false
method:
  name: segment
  hidden_dim: 16
  out_dim: null
  focal_gamma: 1.0
  class_balance: 0.0
  label_smoothing: 0.0
  head_lr_scale: 0.1
optim:
  name: adamw
  lr: 0.01
  lr_scaling: none
  final_lr: 0.0
  warmup_epochs: null
  weight_decay: 0.0001
  final_weight_decay: null
  decay_1d: false
  momentum: 0.9
  beta2: 0.999
  trust: 0.001
  clip_grad_norm: null
  layer_decay: 1.0
  freeze_backbone_epochs: 0.0
  relative_lr: false
train:
  batch_size: 4
  chunk_size: 2
  epochs: 100.0
  steps: 7
  branch_from: null
  continue_from: null
  precision: fp64
  compile: auto
  replay: auto
  timeout: 600.0
checkpoint:
  every_steps: null
  every_minutes: 10.0
  keep: 2
  milestones: 0
  outage_minutes: 60.0
eval:
  train: null
  test: null
  label_field: null
  text_field: null
  prompts:
  - a photo of a {}.
  every_epochs: 0.0
  k: 5
  fit: stretch
  batch_size: 128
  probe_epochs: 30
  focal_gamma: 0.0
  part_size: 4096
  maps: null
  patches: false
log:
  every_steps: 1
  sample_keys: true
  health: true
  pictures: false
  tensorboard: false
  profile_at_step: null
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
  group: null
  tags: []
  images: false
  artifact: false
