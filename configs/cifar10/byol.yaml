# BYOL on CIFAR-10, with ResNet-18 for 200 epochs.
#   torchrun --nproc-per-node gpu -m dist_ssl train cifar10/byol \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: lightly's CIFAR-10 benchmark, where the teacher's momentum stays at 0.99; ours rises to 1.
# Expect: kNN 86.9 (published, best epoch; not run by us).
views:
  size: 32
  blur: [0.0, 0.0]
model:
  backbone: resnet18_cifar
method:
  name: byol
  hidden_dim: 1024
  out_dim: 256
  teacher_momentum: 0.99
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
