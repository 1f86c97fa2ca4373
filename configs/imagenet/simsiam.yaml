# SimSiam with ResNet-50 for 100 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/simsiam \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: facebookresearch/simsiam.
# Expect: linear 68.1 (published; not run by us).
model:
  backbone: resnet50
  args:
    zero_init_residual: true
method:
  name: simsiam
optim:
  name: sgd
  lr: 0.05
  lr_scaling: linear
  weight_decay: 1e-4
  decay_1d: true
  warmup_epochs: 0
train:
  batch_size: 512
  epochs: 100
eval:
  every_epochs: 10
