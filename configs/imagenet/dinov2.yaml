# DINOv2's short recipe, with ViT-S/16 for 200 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/dinov2 \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: facebookresearch/dinov2. It clips the backbone and the head apart, slows the patch
# embedding by 0.2, and drops each block equally often; we clip the whole, and timm's drop rate
# rises with depth.
# Expect: linear 82.9 and kNN 81.6 with ViT-L/16 (published; not run by us, and none for ViT-S).
model:
  backbone: timm/vit_small_patch16_224
  args:
    drop_path_rate: 0.3
    init_values: 1.0e-5
method:
  name: dinov2
optim:
  name: adamw
  lr: 2e-3
  lr_scaling: sqrt
  final_lr: 1e-6
  weight_decay: 0.04
  final_weight_decay: 0.4
  warmup_epochs: 20
  clip_grad_norm: 3.0
  layer_decay: 0.9
train:
  batch_size: 2048
  epochs: 200
eval:
  every_epochs: 10
  k: 20
