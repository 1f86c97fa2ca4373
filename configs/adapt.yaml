# Adapts a pretrained ViT or ConvNet to your own images, without labels.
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
  name: refine
  temperature: 0.2
optim:
  name: adamw
  lr: 8e-4
  relative_lr: true  # one model's weights are 16 times the size of another's
  weight_decay: 1e-4
  clip_grad_norm: 3.0
train:
  batch_size: 64
  epochs: 2
