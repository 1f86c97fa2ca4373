"""What a MODEL argument names: a run, an export, or weights that others have published."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from dist_ssl.config.fields import on_disk_or_bucket, path_or_bucket
from dist_ssl.config.loading import build_config
from dist_ssl.config.provenance import Provenance
from dist_ssl.config.schema import Config, Data
from dist_ssl.config.trees import Overrides, Tree, given_keys, merge
from dist_ssl.console import say
from dist_ssl.errors import UserError
from dist_ssl.models import published
from dist_ssl.models.backbones import BackboneSpec, build_backbone, feature_width
from dist_ssl.models.initial import initial_weights
from dist_ssl.models.patches import check_patches, outline
from dist_ssl.models.stored import read_model
from dist_ssl.models.weights import Weights, host_copy
from dist_ssl.redaction import redact_tree
from dist_ssl.runs import checkpoints
from dist_ssl.runs.best import better_than
from dist_ssl.runs.folder import run_of

Place = str | os.PathLike[str]
# How a new run with this config would begin.
Start = Callable[[Config], tuple[BackboneSpec, Weights | None]]
_LARGEST_DEFAULT_SIZE = 224
_OF_ANY_MODEL = ("views.size", "eval.fit", "model.args")
_OF_PUBLISHED_WEIGHTS = ("views.mean", "views.std", "views.colour", "model.init_prefix")


@dataclass(frozen=True)
class Source:
    """It can be sent to ranks that see neither the disk nor the hub."""

    # An absolute path, a URL or a name.
    origin: str
    # None for published weights, which are fitted to the settings as a new run's are.
    ours: checkpoints.Checkpoint | Weights | None = None
    defaults: Tree = field(default_factory=dict)
    # Whether it has a text tower too.
    has_text: bool = False
    # Whether it is fine-tuned.
    has_head: bool = False

    def config(self, overrides: Overrides, also_open: Sequence[str] = ()) -> Config:
        """The settings that shape the model, and those that begin with one of `also_open`."""
        config = build_config(self.defaults, overrides)
        allowed = (*also_open, *_OF_ANY_MODEL, *(() if self.ours else _OF_PUBLISHED_WEIGHTS))
        recorded = self.defaults["model"].get("backbone")
        if recorded in (None, config.model.backbone):
            allowed += ("model.backbone",)
        check_overrides(overrides, allowed, self.origin)
        named = "model.backbone" in given_keys(overrides)
        if not (recorded or named):
            raise UserError(
                f"{self.origin} was not written by dist-ssl, so its backbone is unknown. Name it "
                "with the setting model.backbone, such as resnet50 or timm/vit_base_patch16_224."
            )
        return config.with_provenance(Provenance(frozenset(["model.backbone"] if named else [])))

    def weights(self, config: Config, start: Start = initial_weights) -> Weights:
        """With their spec, under the names and in the shapes of the backbone that it describes."""
        # A class that the user names may be imported. One that only a file names may not.
        named = config.was_chosen("model.backbone")
        if self.ours is None:
            with torch.random.fork_rng(devices=[]):
                spec, found = start(config)
            assert found is not None
            found = replace(found, fit=config.eval.fit, may_import=named)
            return self._fitted(found, spec, config.model.init_prefix)
        ours = self.ours if isinstance(self.ours, Weights) else Weights.of_checkpoint(self.ours)
        assert ours.spec is not None
        spec = _with_credentials(ours.spec, config)
        ours = replace(ours, spec=spec, fit=config.eval.fit, may_import=ours.may_import or named)
        if config.views.size == spec.size:
            return ours
        if not spec.name.startswith("timm/"):
            return replace(ours, spec=replace(spec, size=config.views.size))
        args = {key: value for key, value in spec.args.items() if key != "img_size"}
        spec = replace(spec, size=config.views.size, args=args)
        check_patches(outline(spec), spec.name, config.views)
        return self._fitted(ours, spec, "")

    def _fitted(self, weights: Weights, spec: BackboneSpec, prefix: str | None) -> Weights:
        with torch.random.fork_rng(devices=[]):
            backbone = build_backbone(spec)
        weights.load_into(backbone, self.origin, prefix, spec.pixels.channels)
        feature_width(backbone.eval(), spec.name, [spec.size], spec.pixels.channels)
        return replace(weights, tensors=host_copy(backbone), spec=spec)


def find_source(
    model: Place, files: Sequence[str] = (checkpoints.MODEL,), settings: Data | None = None
) -> Source:
    """A path that exists wins over a name. Of a checkpoint, `files` are read."""
    place, name = path_or_bucket(model, "The model"), os.fspath(model)
    if isinstance(place, str) or os.path.lexists(place):
        location = on_disk_or_bucket(os.fspath(place))
        return _at(location, location, files, settings)
    if not name.startswith("timm/"):
        return _at(os.path.abspath(published.fetch_folder(name)), name, files, settings)
    try:
        spec = published.timm_spec(name)
    except UserError as error:
        raise UserError(str(error).removeprefix("model.backbone: ")) from None
    return _published(name, spec or BackboneSpec(name, _LARGEST_DEFAULT_SIZE), "pretrained")


def check_overrides(overrides: Overrides, allowed: Sequence[str], fixed_by: str) -> None:
    for override in overrides:
        if not override.startswith(tuple(allowed)):
            keys = ", ".join(f"{key}*" if key.endswith(".") else key for key in allowed)
            key = override.partition("=")[0]
            raise UserError(f"{key} is fixed by {fixed_by}. Here you can set {keys}.")


def announce(source: Source, settings: Data | None = None) -> None:
    """Say which weights are used, and if their run has kept better ones."""
    say(f"Using {source.origin}")
    ours, run = source.ours, run_of(source.origin, settings)
    if run and isinstance(ours, checkpoints.Checkpoint) and (line := better_than(run, ours.step)):
        say(line)


def _at(location: str, origin: str, files: Sequence[str], settings: Data | None) -> Source:
    model = read_model(location, files, settings)
    if isinstance(model, checkpoints.Checkpoint):
        meta, fit = model.state["backbone"], model.state["config"]["eval"]["fit"]
        defaults = _settings(meta["name"], meta["size"], fit)
        return Source(
            str(model.path), model, defaults, "text" in model.state, "head" in model.state
        )
    has_text = model.text is not None
    if model.spec and not model.is_published:
        defaults = _settings(model.spec.name, model.spec.size, model.fit)
        return Source(origin, model, defaults, has_text, model.head is not None)
    # Positions that are resampled would no longer suit a text tower.
    largest = model.spec.size if model.spec and has_text else _LARGEST_DEFAULT_SIZE
    return replace(_published(origin, model.spec, location, largest), has_text=has_text)


def _published(
    origin: str, spec: BackboneSpec | None, init: str, largest: int = _LARGEST_DEFAULT_SIZE
) -> Source:
    own = _settings(spec.name, min(spec.size, largest), "crop") if spec else {}
    return Source(
        origin, None, merge(own, {"model": {"init": init, "args": spec.args if spec else {}}})
    )


def _settings(backbone: str, size: int, fit: str) -> Tree:
    return {"model": {"backbone": backbone}, "views": {"size": size}, "eval": {"fit": fit}}


def _with_credentials(spec: BackboneSpec, config: Config) -> BackboneSpec:
    """Credentials among `model.args` are never saved, so they may be given again."""
    saved = redact_tree(spec.args)
    for key, value in redact_tree(config.model.args).items():
        if key not in saved or value != saved[key]:
            raise UserError(f"model.args.{key} is fixed by the run, but for its credentials.")
    return spec.with_credentials(config.model.args)
