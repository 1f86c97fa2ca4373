"""The weights that `model.init` names, and the normalisation that comes with them."""

from dataclasses import replace
from pathlib import Path

from dist_ssl.config.schema import Config
from dist_ssl.errors import Failure, UserError
from dist_ssl.models.backbones import BackboneSpec, check_timm_name, timm_model
from dist_ssl.models.weights import Weights


def initial_weights(config: Config) -> tuple[BackboneSpec, Weights | None]:
    model, views = config.model, config.views
    spec = BackboneSpec(model.backbone, views.size, model.args)
    weights = None
    if model.init == "pretrained":
        weights = _from_hub(spec)
    elif model.init:
        weights = Weights.read(Path(model.init))
    trained_with = weights.spec if weights and weights.spec else spec
    if weights and not weights.spec and spec.name.startswith("timm/") and "." in spec.name:
        trained_with = _with_timm_normalisation(spec)
    return replace(
        spec, mean=views.mean or trained_with.mean, std=views.std or trained_with.std
    ), weights


def _with_timm_normalisation(spec: BackboneSpec) -> BackboneSpec:
    import timm

    published = timm.models.get_pretrained_cfg(check_timm_name(spec.name))
    assert published is not None
    return replace(spec, mean=tuple(published.mean), std=tuple(published.std))


def _from_hub(spec: BackboneSpec) -> Weights:
    import timm

    # timm's ResNets have torchvision's layout and names.
    name = check_timm_name(spec.name) if spec.name.startswith("timm/") else spec.name
    published = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    if not (published and published.has_weights):
        raise UserError(
            f"model.init: there are no pretrained weights for {spec.name}. "
            "Choose a backbone such as timm/resnet18.a1_in1k, or give a weights file."
        )
    try:
        model = timm_model(spec, pretrained=True)
    except UserError:
        raise
    except Exception as error:  # The hub's client, its transport and timm each have their own.
        raise Failure(
            f"Could not get the weights of {name} from huggingface.co: {error}\n"
            "On nodes without internet, download the file and give its path as model.init."
        ) from None
    return Weights(dict(model.state_dict()), _with_timm_normalisation(spec))
