# SimSiam on CIFAR-10, with ResNet-18 for 200 epochs.
#   torchrun --nproc-per-node gpu -m dist_ssl train cifar10/simsiam \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: lightly's CIFAR-10 benchmark. Ours keeps the paper's three-layer projector and
#   constant predictor rate.
# Expect: kNN 81.9 (published, best epoch; not run by us).
views:
  size: 32
  blur: [0.0, 0.0]
model:
  backbone: resnet18_cifar
method:
  name: simsiam
  hidden_dim: 2048
  out_dim: 2048
optim:
  name: sgd
  lr: 0.06
  weight_decay: 5e-4
  decay_1d: true
  warmup_epochs: 0
train:
  batch_size: 128
  epochs: 200
eval:
  every_epochs: 10
