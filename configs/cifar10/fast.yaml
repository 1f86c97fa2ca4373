# cifar10/quick with Muon and growing views.
#   torchrun --nproc-per-node 2 -m dist_ssl train cifar10/fast \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: our own. Expect: the kNN of ten epochs of cifar10/quick (measured by us: see
#   docs/fast.md). Longer runs and larger images are not measured.
views:
  size: 32
  start_size: 16
  min_scale: 0.3
  jitter: [0.4, 0.4, 0.4, 0.1]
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
  lr: 3e-2
  momentum: 0.8
  weight_decay: 0.2
train:
  batch_size: 256
  epochs: 3
