"""Secrets are planted in every setting that takes text, and must be found nowhere."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_ssl.config.changes import check_changes, fixed_settings, flatten
from dist_ssl.config.loading import load_config, stored_config
from dist_ssl.console import printable
from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained.export import export
from dist_ssl.redaction import redact, redact_arguments, redact_tree
from tests.rigs.jobs import Job, status
from tests.rigs.plugins import Small, Troubled
from tests.rigs.runs import TINY
from tests.rigs.servers import FileServer

OWN = {"method.name": f"{__name__}:Method", "model.backbone": f"{__name__}:Backbone"}
URLS = [
    "https://me:{}@host.invalid/a.tar",
    "s3://key:a/{}@bucket/a.tar",
    "https://host.invalid/a?X-Amz-Signature={}&b=1",
    "https://host.invalid/it's.tar?name=o'hara&k={}",
    "az://container/a.tar?sv=1&se={}",
]
ASSIGNMENTS = ["hf_token={}", "user=me password='a {}'", "Bearer {}"]
NAMES = ["hf_token", "token", "apiKey", "aws_secret_access_key", "password", "Authorization"]
SECRETS = st.from_regex(r"Zq[A-Za-z0-9]{10,30}", fullmatch=True)


class Backbone(Small):
    def __init__(self, hf_token, **_):
        assert hf_token.startswith("Zq")
        super().__init__()


class Method(Troubled):
    def __init__(self, feature_dim, hidden_dim, out_dim, hf_token, **_):
        assert hf_token.startswith("Zq")
        super().__init__(feature_dim, hidden_dim, out_dim)


def takes(key, value):
    try:
        load_config({}, OWN | {key: value})
    except UserError:
        return False
    return True


KEYS = list(flatten(load_config({}, OWN)))


def arguments(secret):
    nested = dict.fromkeys(NAMES, secret) | {"urls": [template.format(secret) for template in URLS]}
    return {
        **nested,
        "deeper": [nested],
        "texts": [template.format(secret) for template in ASSIGNMENTS],
    }


@pytest.mark.parametrize("key", KEYS)
@settings(max_examples=8)
@given(SECRETS, st.sampled_from(URLS), st.sampled_from(NAMES))
def test_no_setting_gives_a_secret_away(key, secret, url, name):
    for value in (url.format(secret), [url.format(secret)], {"a": {name: secret}}):
        typed = f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        try:
            written = json.dumps(load_config({"method": {"name": "a:B"}}, [typed]).saved())
        except UserError as error:
            written = printable(str(error))
        assert secret not in written + redact_arguments([typed])[0]


@given(SECRETS, st.sampled_from(URLS + ASSIGNMENTS), st.sampled_from(["{}", "'{}'", "({}),"]))
def test_no_message_gives_a_secret_away(secret, form, around):
    cleaned = redact(f"Cannot read {around.format(form.format(secret))} today.")
    assert secret not in cleaned and cleaned.startswith("Cannot") and cleaned.endswith(" today.")


@given(SECRETS, st.sampled_from(NAMES))
def test_a_renewed_or_stored_secret_is_the_same_run(secret, name):
    old, new = (
        load_config({}, {"model.args": arguments(token)}) for token in ("Zq-earlier", secret)
    )
    with_secret = old.model_dump(mode="json")
    for saved in (old.saved(), with_secret):
        assert check_changes(stored_config(saved), new) == []
    assert fixed_settings(old) == fixed_settings(new)
    assert secret not in redact_arguments([f"model.args.hub.{name}={secret}"])[0]


def test_a_url_that_was_saved_with_part_of_its_query_is_the_same_run():
    config = load_config({}, {"model.args.url": "https://host/a?name=o'hara&sig=1"})
    saved = config.saved()
    saved["model"]["args"]["url"] = "https://host/a'hara&sig=1"
    assert check_changes(stored_config(saved), config) == []


def test_innocent_values_stay():
    args = {"class_token": False, "reg_tokens": 4, "max_tokens": 4096, "token_drop": 0.5}
    args |= {"global_pool": "token", "mask_token": "[MASK]", "token_mixer": "pool", "token": True}
    args |= {"set": "hf://datasets/a/b@main/x?.tar", "url": "http://host:80/a@b", "key": "cls"}
    args |= {"folder": "/data/token=7/a.tar"}
    assert redact_tree(args) == args
    typed = [f"model.args.{key}={value}" for key, value in args.items() if key != "token"]
    assert redact_arguments(typed) == typed


def test_no_file_holds_a_secret(tmp_path, shards):
    draws, run = random.Random(0), tmp_path / "run"
    # These name code or weights that must exist. The test above covers them.
    unplanted = {"run_dir", "model.init", "train.branch_from", "data.cache_dir", *OWN}
    texts = [key for key in KEYS if key not in unplanted and takes(key, URLS[0])]
    assert {"wandb.name", "data.train", "eval.label_field"} < set(texts)
    secrets, said = [f"Zq{draws.getrandbits(64):x}" for _ in range(2)], ""
    forms = {key: draws.choice(URLS) for key in texts}
    with FileServer(shards) as server:
        for stop, secret in zip((2, 3), secrets, strict=True):
            server.token = f"o%27{secret}"
            host = server.url.replace("//", f"//me:{secret}@")
            data = f"{host}/{min(shards.glob('*.tar')).name}?token=o%27{secret}"
            planted = {key: form.format(secret) for key, form in forms.items()}
            planted |= dict.fromkeys(["data.train", "eval.train", "eval.test"], data)
            # W&B allows no URL here.
            planted |= dict.fromkeys(["wandb.project", "wandb.entity"], f"hf_token={secret}")
            # These would have no effect here, and be refused.
            planted |= dict.fromkeys(["model.init_prefix", "data.label_field", "data.member"])
            planted |= dict.fromkeys(["data.text_field", "eval.text_field", "data.mask_field"])
            planted["eval.prompts"] = json.dumps([planted["eval.prompts"] + " {}"])
            planted |= {key: json.dumps(arguments(secret)) for key in KEYS if key.endswith(".args")}
            plain = {"run_dir": run, "train.stop_at_step": stop, "train.batch_size": 4}
            plain |= {"wandb.mode": "offline", "wandb.artifact": True, "eval.every_epochs": 0}
            typed = [f"{key}={value}" for key, value in (planted | OWN | plain).items()]
            said += Job("train", TINY, *typed).succeeds().stderr
        again = [f"model.args.hf_token={secret}", "eval.label_field=null"]
        said += Job("embed", run, data, tmp_path / "vectors", *again).succeeds().stderr
    for name in ("a.safetensors", "a.onnx"):
        export(run, tmp_path / name, backbone=Backbone(secret))
    assert "Resuming" in said and status(run)["step"] == 3
    written = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert (
        sum(
            b"host.invalid" in content
            for path, content in written.items()
            if path.suffix == ".wandb"
        )
        == 2
    )
    for secret in secrets:
        assert secret not in said
        assert [path for path, content in written.items() if secret.encode() in content] == []
