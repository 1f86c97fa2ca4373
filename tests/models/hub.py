"""A cache that the hub's client reads, so that no network is needed."""

import json

import safetensors.torch


def publish(cache, name, tensors, config=None):
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    folder = repository / "snapshots" / commit
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder
