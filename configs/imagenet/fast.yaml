# imagenet/simclr with Muon and growing views, for half the epochs: a third of the pixels.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/fast \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: our own, carried over from cifar10/fast. See docs/fast.md.
# Expect: nothing is published or measured. It has not run on ImageNet; tune optim.lr.
views:
  start_size: 128
model:
  backbone: resnet50
  zero_init_residual: true
method:
  name: simclr
optim:
  name: muon
  lr: 1e-3
  lr_scaling: sqrt
  weight_decay: 0.1
train:
  batch_size: 4096
  epochs: 50
eval:
  every_epochs: 10
