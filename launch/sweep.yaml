# Short trials, ranked by kNN. The loss cannot rank them: it moves with the temperature, and for
# some methods it is lowest at a collapse. Set the four paths, then from a clone:
#
#   wandb sweep --project dist-ssl launch/sweep.yaml
#   wandb agent ENTITY/dist-ssl/SWEEP_ID
method: bayes
run_cap: 20
metric:
  name: knn_top1
  goal: maximize
parameters:
  optim.lr:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.01
  method.temperature:
    values: [0.1, 0.2, 0.5]
  views.min_scale:
    values: [0.1, 0.2, 0.4]
command:
  - bash
  - launch/torchrun.sh
  - train
  - cifar10/quick
  - run_dir=runs/sweep # each trial gets a folder inside it
  - data.train=shards/train
  - eval.train=shards/train
  - eval.test=shards/validation
  - train.epochs=5
  - ${args_no_hyphens} # on the command line, so that every rank gets the trial's values
