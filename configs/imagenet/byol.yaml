# BYOL with ResNet-50 for 100 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/byol \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: deepmind-research's 100-epoch BYOL settings.
# Expect: as solo-learn at batch 2,048, linear 68.4 (published; not run by us).
model:
  backbone: resnet50
  zero_init_residual: true
method:
  name: byol
optim:
  name: lars
  lr: 0.45
  lr_scaling: linear
  weight_decay: 1e-6
  warmup_epochs: 10
train:
  batch_size: 4096
  epochs: 100
eval:
  every_epochs: 10
