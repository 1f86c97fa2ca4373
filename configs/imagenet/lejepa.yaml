# LeJEPA with ViT-S/16 for 100 epochs. If memory runs out, set train.chunk_size.
#   torchrun --nproc-per-node gpu -m dist_ssl train imagenet/lejepa \
#       data.train=shards/train eval.train=shards/train eval.test=shards/test
# Source: rbalestr-lab/lejepa's general recipe, with lightly's head. The batch size, the length and
#   the drop rate are our choice.
# Expect: linear about 64 and kNN 47 (lightly's, published for its own recipe; not run by us).
model:
  backbone: timm/vit_small_patch16_224
  args:
    drop_path_rate: 0.1
method:
  name: lejepa
optim:
  name: adamw
  lr: 5e-4
  final_lr: 5e-7
  weight_decay: 0.05
  warmup_epochs: 10
train:
  batch_size: 512
  epochs: 100
eval:
  every_epochs: 10
