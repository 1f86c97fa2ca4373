# A few CPU minutes on CIFAR-10: the run behind the figures in docs/results.md.
#   torchrun --nproc-per-node 2 -m dist_ssl train cifar10/quick \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: our own. Expect: see docs/results.md (measured by us).
views:
  size: 32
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
  name: adamw
  lr: 2e-3
  weight_decay: 1e-4
  warmup_epochs: 0.5
train:
  batch_size: 256
  epochs: 5
