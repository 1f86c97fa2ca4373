# DINO with ViT-S/16 for 100 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/dino \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: facebookresearch/dino. It clips each tensor's gradient; we clip the whole.
# Expect: linear 74.0 and kNN 69.3 (published; not run by us).
model:
  backbone: timm/vit_small_patch16_224
  args:
    drop_path_rate: 0.1
method:
  name: dino
optim:
  name: adamw
  lr: 5e-4
  lr_scaling: linear
  final_lr: 1e-6
  weight_decay: 0.04
  final_weight_decay: 0.4
  warmup_epochs: 10
  clip_grad_norm: 3.0
train:
  batch_size: 512
  epochs: 100
eval:
  every_epochs: 10
  k: 20
