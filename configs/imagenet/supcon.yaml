# SupCon with ResNet-50 for 100 epochs. It needs labels. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/supcon \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: HobbitLong/SupContrast's loss, with the views, head and optimizer of imagenet/simclr.
# Expect: unknown for this recipe. The source reports linear 79.1 with a momentum encoder
#   (published; not run by us).
views:
  min_scale: 0.08
  jitter: [0.8, 0.8, 0.8, 0.2]
  blur: [0.5, 0.5]
model:
  backbone: resnet50
  zero_init_residual: true
method:
  name: supcon
optim:
  name: lars
  lr: 1.2
  lr_scaling: sqrt
  weight_decay: 1e-6
  warmup_epochs: 10
train:
  batch_size: 4096
  epochs: 100
eval:
  every_epochs: 10
