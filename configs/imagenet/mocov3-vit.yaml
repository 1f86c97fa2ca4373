# MoCo v3 with ViT-S/16 for 300 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/mocov3-vit \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: facebookresearch/moco-v3. Ours learns the position embedding, and has no batch norm
#   after the predictor.
# Expect: linear 73.2 (published; not run by us).
views:
  min_scale: 0.08
model:
  backbone: timm/vit_small_patch16_224
  args:
    num_heads: 12
    weight_init: moco
  freeze_patch_embedding: true
method:
  name: mocov3
  temperature: 0.2
  projector_layers: 3
optim:
  name: adamw
  lr: 1.5e-4
  lr_scaling: linear
  weight_decay: 0.1
  decay_1d: true
  warmup_epochs: 40
train:
  batch_size: 4096
  epochs: 300
eval:
  every_epochs: 10
