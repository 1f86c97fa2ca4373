# Adapts a pretrained ViT or ConvNet to your own images, without labels.
#   torchrun --nproc-per-node gpu -m dist_ssl train adapt data.train=photos
# Source: our own. Expect: see docs/adapt.md (measured by us).
views:
  min_scale: 0.4
  # Without grey and hue, colour alone tells the images apart, and the features get worse.
  jitter: [0.4, 0.4, 0.4, 0.1]
  grey: 0.2
  blur: [0.0, 0.0]
model:
  backbone: facebook/dinov2-small
  init: pretrained
  freeze_batch_norm: true  # new statistics would change what every pretrained layer computes
method:
  name: refine
  hidden_dim: 1024  # with no head, a ResNet that already suits the data gets worse
  anchor_weight: 0.1  # without it, patch features wear down as training goes on
optim:
  name: muon
  lr: 3e-3
  relative_lr: true  # one model's weights are 16 times the size of another's
  weight_decay: 1e-4
  clip_grad_norm: 3.0
train:
  batch_size: 64
  epochs: 2
