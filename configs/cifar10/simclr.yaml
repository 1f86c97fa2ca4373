# SimCLR on CIFAR-10, with ResNet-18 for 200 epochs.
#   torchrun --nproc-per-node gpu -m dist_ssl train cifar10/simclr \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: lightly's CIFAR-10 benchmark.
# Expect: kNN 84.7 (published, best epoch; not run by us).
views:
  size: 32
  jitter: [0.4, 0.4, 0.4, 0.1]
  blur: [0.0, 0.0]
model:
  backbone: resnet18_cifar
method:
  name: simclr
  hidden_dim: 512
  out_dim: 128
  temperature: 0.5
optim:
  name: sgd
  lr: 0.12
  lr_scaling: linear
  weight_decay: 5e-4
  decay_1d: true
  warmup_epochs: 0
train:
  batch_size: 128
  epochs: 200
eval:
  every_epochs: 10
