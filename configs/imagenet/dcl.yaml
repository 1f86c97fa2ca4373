# DCL with ResNet-50 for 100 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/dcl \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: lightly's ImageNet benchmark.
# Expect: for an earlier form of the loss, linear 65.1 and kNN 49.6 (published; not run by us).
model:
  backbone: resnet50
method:
  name: dcl
optim:
  name: lars
  lr: 1.2  # 0.075 x sqrt(batch_size)
  lr_scaling: sqrt
  weight_decay: 1e-6
  warmup_epochs: 10
train:
  batch_size: 256
  epochs: 100
eval:
  every_epochs: 10
