# SimCLR with ResNet-50 for 100 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/simclr \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: google-research/simclr, with lightly's weight decay.
# Expect: linear about 64.5 (published; not run by us).
model:
  backbone: resnet50
  zero_init_residual: true
method:
  name: simclr
optim:
  name: lars
  lr: 1.2  # 0.075 x sqrt(batch_size)
  lr_scaling: sqrt
  weight_decay: 1e-6
  warmup_epochs: 10
train:
  batch_size: 4096
  epochs: 100
eval:
  every_epochs: 10
