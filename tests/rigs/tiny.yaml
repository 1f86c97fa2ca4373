data:
  workers: 0
  lanes: 4
views:
  size: 16
  min_scale: 0.3
  blur: [0.5, 0.5]
model:
  backbone: convnet
method:
  hidden_dim: 16
  out_dim: 8
train:
  batch_size: 14
  steps: 10
  precision: fp32
checkpoint:
  milestones: 0
eval:
  k: 5
log:
  every_steps: 1
  sample_keys: true
wandb:
  mode: disabled
