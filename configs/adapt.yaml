# Adapts a pretrained model to your own images, without labels. It suits a ViT too.
#   torchrun --nproc-per-node gpu -m dist_ssl train adapt data.train=photos \
#       model.backbone=timm/resnet18.a1_in1k
# Source: our own. Expect: see docs/results.md (measured by us).
views:
  min_scale: 0.3
  jitter: [0.4, 0.4, 0.2, 0.0]  # no hue and no grey: in your images, colour may matter
  grey: 0.0
  blur: [0.0, 0.0]
model:
  backbone: timm/resnet18.a1_in1k
  init: pretrained
  freeze_batch_norm: true  # new statistics would change what every pretrained layer computes
method:
  name: simclr
  temperature: 0.2
  hidden_dim: 1024
  out_dim: 128
optim:
  name: adamw
  lr: 1e-3
  weight_decay: 1e-4
  warmup_epochs: 0.5
  freeze_backbone_epochs: 1  # else the first gradients, from random heads, undo the pretraining
  layer_decay: 0.8
  clip_grad_norm: 3.0
train:
  batch_size: 256
  epochs: 10
