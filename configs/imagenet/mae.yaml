# MAE with ViT-B/16 for 800 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/mae \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: facebookresearch/mae. Our backbone learns its position embedding, and starts as MoCo v3's.
# Expect: fine-tuned 83.6 and linear 67.8 (published; not run by us). kNN stays low.
model:
  backbone: timm/vit_base_patch16_224
  args:
    weight_init: moco
method:
  name: mae
optim:
  name: adamw
  lr: 1.5e-4
  lr_scaling: linear
  beta2: 0.95
  weight_decay: 0.05
  warmup_epochs: 40
train:
  batch_size: 4096
  epochs: 800
eval:
  every_epochs: 50
