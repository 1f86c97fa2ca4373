# What earlier releases had where a later one differs, from the newest release to the oldest.
# A run that was begun with these values goes on with them: see `changes.as_begun`.
#
# Before you change a preset, copy it whole under `presets` of the last release. Before you change a
# default, put its value under `defaults`, for `all` methods or for one by name. A new setting needs
# an entry only if its default does not do what the release did.
0.3.0:
  presets:
    adapt:
      views:
        min_scale: 0.4
        jitter: [0.4, 0.4, 0.4, 0.1]
        grey: 0.2
        blur: [0.0, 0.0]
      model:
        backbone: facebook/dinov2-small
        init: pretrained
        freeze_batch_norm: true
      method:
        name: refine
        hidden_dim: 1024
      optim:
        name: muon
        lr: 3e-3
        relative_lr: true
        weight_decay: 1e-4
        clip_grad_norm: 3.0
      train:
        batch_size: 64
        epochs: 2
0.2.0:
  presets:
    adapt:
      views:
        min_scale: 0.4
        jitter: [0.4, 0.4, 0.4, 0.1]
        grey: 0.2
        blur: [0.0, 0.0]
      model:
        backbone: timm/resnet18.a1_in1k
        init: pretrained
        freeze_batch_norm: true
      method:
        name: refine
        hidden_dim: 1024
      optim:
        name: muon
        lr: 3e-3
        relative_lr: true
        weight_decay: 1e-4
        clip_grad_norm: 3.0
      train:
        batch_size: 64
        epochs: 2
    adapt-dinov2:
      views:
        min_scale: 0.32
        blur: [0.0, 0.0]
        solarize: [0.0, 0.0]
      model:
        backbone: timm/vit_small_patch14_dinov2.lvd142m
        init: pretrained
      method:
        name: dinov2
        hidden_dim: 1024
        out_dim: 1024
        teacher_temperature: 0.04
        teacher_warmup_epochs: 0
        teacher_momentum: 0.9
        freeze_prototypes_epochs: 0
      optim:
        name: adamw
        lr: 4e-4
        relative_lr: true
        weight_decay: 1e-4
        freeze_backbone_epochs: 0.5
        clip_grad_norm: 3.0
      train:
        batch_size: 64
        epochs: 2
    distill:
      model:
        backbone: resnet18
      method:
        name: distill
        teacher: timm/vit_small_patch14_dinov2.lvd142m
        teacher_pass: once
      optim:
        name: muon
        lr: 1e-2
        weight_decay: 0.1
      train:
        batch_size: 128
        epochs: 30
0.1.0:
  defaults:
    all:
      views: {small_size: null}
      eval: {k: 200}
      wandb: {project: dist-ssl}
  presets:
    adapt:
      views:
        min_scale: 0.3
        jitter: [0.4, 0.4, 0.2, 0.0]
        grey: 0.0
        blur: [0.0, 0.0]
      model:
        backbone: timm/resnet18.a1_in1k
        init: pretrained
        freeze_batch_norm: true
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
        freeze_backbone_epochs: 1
        layer_decay: 0.8
        clip_grad_norm: 3.0
      train:
        batch_size: 256
        epochs: 10
    demo:
      views: {size: 28, min_scale: 0.3, jitter: [0.4, 0.4, 0.0, 0.0], grey: 0.0, blur: [0.0, 0.0]}
      model: {backbone: convnet}
      method: {name: simclr, temperature: 0.2, hidden_dim: 512, out_dim: 128}
      optim: {name: adamw, lr: 2e-3, warmup_epochs: 1}
      train: {batch_size: 256, epochs: 20}
      eval: {every_epochs: 5, k: 20}
      log: {every_steps: 20}
      wandb: {mode: offline}
    imagenet/byol:
      method: {name: byol}
      optim: {name: lars, lr: 0.45, lr_scaling: linear, weight_decay: 1e-6, warmup_epochs: 10}
      train: {batch_size: 4096}
      eval: {every_epochs: 10}
    imagenet/dino:
      model: {backbone: timm/vit_small_patch16_224, args: {drop_path_rate: 0.1}}
      method: {name: dino}
      optim:
        lr: 5e-4
        lr_scaling: linear
        final_lr: 1e-6
        weight_decay: 0.04
        final_weight_decay: 0.4
        warmup_epochs: 10
        clip_grad_norm: 3.0
      train: {batch_size: 512}
      eval: {every_epochs: 10}
    imagenet/mocov3-vit:
      views: {min_scale: 0.08}
      model:
        backbone: timm/vit_small_patch16_224
        args: {num_heads: 12}
        freeze_patch_embedding: true
      method: {name: mocov3, temperature: 0.2, projector_layers: 3}
      optim: {lr: 1.5e-4, lr_scaling: linear, weight_decay: 0.1, decay_1d: true, warmup_epochs: 40}
      train: {batch_size: 4096, epochs: 300}
      eval: {every_epochs: 10}
    imagenet/simclr:
      optim: {name: lars, lr: 1.2, lr_scaling: sqrt, weight_decay: 1e-6, warmup_epochs: 10}
      train: {batch_size: 4096}
      eval: {every_epochs: 10}
