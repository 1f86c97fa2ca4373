# MoCo v3 with ResNet-50 for 100 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/mocov3 \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: facebookresearch/moco-v3.
# Expect: linear 68.9 (published; not run by us).
model:
  backbone: resnet50
  args:
    zero_init_residual: true
method:
  name: mocov3
optim:
  name: lars
  lr: 0.6
  lr_scaling: linear
  weight_decay: 1e-6
  warmup_epochs: 10
train:
  batch_size: 4096
  epochs: 100
eval:
  every_epochs: 10
