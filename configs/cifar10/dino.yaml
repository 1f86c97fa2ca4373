# DINO on CIFAR-10, with ResNet-18 for 200 epochs.
#   torchrun --nproc-per-node gpu -m dist_ssl train cifar10/dino \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: lightly's CIFAR-10 benchmark. Our head has the paper's two hidden layers, and the
#   teacher's momentum rises to 1.
# Expect: kNN 84.0 (published, best epoch; not run by us).
views:
  size: 32
  blur: [0.0, 0.0]
model:
  backbone: resnet18_cifar
method:
  name: dino
  hidden_dim: 2048
  out_dim: 2048
  head_batch_norm: true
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
