# What `dist-ssl demo` trains, on 6,000 Fashion-MNIST images.
#   dist-ssl demo
# Source: our own. Expect: see docs/results.md (measured by us).
views:
  size: 28
  start_size: 16
  min_scale: 0.3
  jitter: [0.4, 0.4, 0.0, 0.0]  # the images are grey
  grey: 0.0
  blur: [0.0, 0.0]
model:
  backbone: convnet
method:
  name: simclr
  temperature: 0.2
  hidden_dim: 512
  out_dim: 128
optim:
  name: muon
  lr: 2e-2
  weight_decay: 0.1
train:
  batch_size: 256
  epochs: 10
eval:
  every_epochs: 5
  k: 20
log:
  every_steps: 20
wandb:
  mode: offline
