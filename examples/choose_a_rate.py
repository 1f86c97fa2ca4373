"""Trains at two learning rates, and embeds and exports with the one that scores better.

python examples/choose_a_rate.py TRAIN VALIDATION    # folders with a sub-folder for each class
"""

import sys

import dist_ssl

train, validation = sys.argv[1:]
scores = {}
for rate in (1e-3, 6e-3):
    run = dist_ssl.train("cifar10/quick", {"data.train": train, "optim.lr": rate})
    scores[run.path] = dist_ssl.evaluate(run.path, {"eval.train": train, "eval.test": validation})
    print(f"lr {rate}: kNN {scores[run.path]['knn_top1']:.1f}%")

best = max(scores, key=lambda path: scores[path]["knn_top1"])
dist_ssl.embed(best, validation, "vectors")
dist_ssl.export(best, "backbone.safetensors")
