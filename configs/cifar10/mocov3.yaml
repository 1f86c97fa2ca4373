# MoCo v3 on CIFAR-10, with ResNet-18 for 1,000 epochs.
#   torchrun --nproc-per-node gpu -m dist_ssl train cifar10/mocov3 \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: solo-learn's CIFAR recipe. Its LARS also caps each layer's rate, which ours does not, so
#   the learning rate is a starting point.
# Expect: linear 93.1 (published; not run by us).
views:
  size: 32
  min_scale: 0.08
  blur: [0.0, 0.0]
model:
  backbone: resnet18_cifar
method:
  name: mocov3
  temperature: 0.2
optim:
  name: lars
  lr: 0.3
  lr_scaling: linear
  trust: 0.02
  weight_decay: 1e-6
  warmup_epochs: 10
train:
  batch_size: 256
  epochs: 1000
eval:
  every_epochs: 20
