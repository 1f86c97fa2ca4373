# Trains a pretrained backbone and a head on your labels, or on your masks if the data has any.
#   dist-ssl train finetune data.train=labelled/train eval.test=labelled/val
# Source: our own, after LP-FT (Kumar et al., 2022). Expect: see docs/finetune.md (measured by us).
model:
  backbone: facebook/dinov2-small
  init: pretrained
  freeze_batch_norm: true  # new statistics would change the features that the head was fitted to
method:
  name: classify  # data with masks makes it segment
optim:
  lr: 4e-3
  relative_lr: true  # one model's weights are 16 times the size of another's
  layer_decay: 0.85
  weight_decay: 0.05
  clip_grad_norm: 1.0
train:
  batch_size: 16
  epochs: 10
eval:
  every_epochs: 2
