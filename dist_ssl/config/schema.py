"""Every setting, with its default. The docstrings are the source of docs/config.md."""

from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, PrivateAttr, SerializeAsAny, model_validator

from dist_ssl.config.fields import (
    Arguments,
    Count,
    Function,
    Init,
    LocalPath,
    Names,
    NotNegative,
    Number,
    PathOrBucket,
    Positive,
    Prompts,
    Section,
    Share,
    Sources,
    Threshold,
    ValueRange,
    Whole,
)
from dist_ssl.config.mask_classes import MaskClassesSetting
from dist_ssl.config.methods import MethodSettings
from dist_ssl.config.provenance import Provenance
from dist_ssl.redaction import redact_tree

Side = Annotated[Count, Field(le=4096)]
Hue = Annotated[Share, Field(le=0.5)]


class Data(Section):
    train: Sources | None = None
    """Required. A folder of shards or images, a shard, a pattern, a manifest, a URL, or a list."""
    member: Annotated[Names, Field(min_length=1)] | None = None
    """In tars whose samples hold several images: a name such as `image.png`, a list, or `all`."""
    label_field: str | None = None
    """For `supcon` and `pairs`: the column or JSON field of labels, if it is not the usual one."""
    text_field: str | None = None
    """The column, JSON field or file ending (`.caption`) of captions, if not the usual one."""
    mask_field: str | None = None
    """The folder, column or tar member (`seg.png`) of masks, if not the usual one."""
    mask_classes: MaskClassesSetting | None = None
    """The masks' class names from 0, or `{value or colour: name}`; null finds their values."""
    pairs: bool = False
    """The two main views come from two images of a sample, or from neighbouring tiles or slices."""
    tile: Annotated[Count, Field(le=8192)] | None = None
    """Each square of this side, in a scene or a slice, is a sample; null takes images whole."""
    tile_stride: Count | None = None
    """Pixels from one tile to the next; null is their side."""
    tile_level: Whole = 0
    """The level of a pyramid that tiles are cut from; 0 is the full size."""
    keep_blank: bool = False
    """Also take the tiles that have no data, or show a slide's bare glass."""
    bands: Annotated[list[Whole], Field(min_length=1, max_length=512)] | None = None
    """Which channels, from 0, in this order; null is all."""
    value_range: ValueRange = "auto"
    """`[low, high]`, or a pair for each channel, maps to 0 and 1. `per_file` finds each file's."""
    no_data: Annotated[list[Number], Field(max_length=16)] | None = None
    """Values that mark a gap in every file; null finds those such as -9999, and `[]` has none."""
    allow_flat: bool = False
    """Go on even if most images reach the model as nearly one colour."""
    as_photos: bool = False
    """Take every image as the 8-bit RGB that a viewer shows, whatever its depth."""
    workers: Annotated[Whole, Field(le=1024)] | Literal["auto"] = "auto"
    """Loader processes per rank; 0 loads in the rank itself."""
    lanes: Count = 32
    """Places in the data that each batch draws from."""
    skip_shards: Names = []  # noqa: RUF012
    """Shards that are not read. Their samples keep their places and are replaced."""
    max_bad_share: Share = 0.01
    """Share of the images that may be unreadable before a run, or `embed`, stops."""
    cache_dir: LocalPath | None = None
    """For remote and compressed shards, and a bucket run's copy; null is the temporary folder."""
    cache_size: Annotated[ByteSize, Field(le=10**30)] = ByteSize(100 * 10**9)
    """Per node, and never more than the disk can spare."""
    retries: Annotated[Whole, Field(le=100)] = 6
    """Further tries of a failed request, after 0.5 s, 1 s, 2 s and so on up to 30 s."""
    stall_seconds: Annotated[Positive, Field(le=10**9)] = 30.0
    """A request with no progress for this long is tried again. Downloads must keep 1 kB/s."""


class Views(Section):
    size: Side = 224
    """Side of the main views, in pixels."""
    main_crops: Annotated[Count, Field(le=2)] = 2
    """Main views of each image. It follows the method: some take only 1."""
    start_size: Side | None = None
    """Their side in the run's first third. It is about halfway in the second, and then `size`."""
    min_scale: Annotated[Share, Field(gt=0)] = 0.08
    """Least share of the image's area in a crop."""
    flip: Share = 0.5
    """Probability of a left-right flip."""
    vertical_flip: Share = 0.0
    """Probability of an up-down flip."""
    quarter_turns: bool = False
    """Turn each view by 0, 90, 180 or 270 degrees."""
    jitter: tuple[NotNegative, NotNegative, NotNegative, Hue] = (0.8, 0.8, 0.8, 0.2)
    """Strength for brightness, contrast, saturation and hue; without colour, see `colour`."""
    jitter_probability: Share = 0.8
    """Probability that a view gets the jitter."""
    grey: Share = 0.2
    """Probability that a view loses its colour."""
    colour: bool | Literal["auto"] = "auto"
    """Whether three channels are RGB. If not, gain and offset replace saturation and hue."""
    blur: tuple[Share, Share] = (0.5, 0.5)
    """Probability of a Gaussian blur for view 1 and view 2; small crops have their mean."""
    solarize: tuple[Share, Share] = (0.0, 0.0)
    """Probability for view 1 and view 2."""
    small_crops: Annotated[Whole, Field(le=32)] = 0
    """Extra views, for methods that take them."""
    small_size: Side | None = None
    """Their side; by default 3/7 of `size`, in steps of 16 above 64 px, and in whole patches."""
    small_min_scale: Annotated[Share, Field(gt=0)] = 0.05
    """Their least area. Their greatest is `min_scale`."""
    token_drop: Annotated[Share, Field(lt=1)] = 0.0
    """Share of each view's patches that a ViT student is not given. A teacher sees them all."""
    mean: Annotated[tuple[Number, ...], Field(min_length=1)] | None = None
    """One for each channel; null is the data's, or for photos `model.init`'s or ImageNet's."""
    std: Annotated[tuple[Positive, ...], Field(min_length=1)] | None = None
    """As `mean`."""
    transform: Function | None = None
    """`module:function` that maps each crop, an `(H, W, C)` array, to the like."""

    @property
    def sizes(self) -> list[int]:
        """The side of each view."""
        small = self.size * 3 / 7
        rounded = 16 * round(small / 16) if self.size > 64 else max(1, round(small))
        return [self.size] * self.main_crops + [self.small_size or rounded] * self.small_crops


class Model(Section):
    backbone: str = "resnet50"
    """`convnet`, `resnet18_cifar`, a torchvision ResNet, `module:Class`, or a name as in `eval`."""
    args: Arguments = {}  # noqa: RUF012
    """Keyword arguments of the backbone, such as timm's `drop_path_rate`."""
    init: Init | None = None
    """`pretrained`, a weights file, or another run's folder, on a disk or in a bucket."""
    init_prefix: str | None = None
    """Chooses among several backbones in one weights file, such as `teacher.backbone.`."""
    zero_init_residual: bool = False
    """Without `init`, each block of a torchvision ResNet starts with its last batch norm at 0."""
    freeze_batch_norm: bool = False
    """The backbone's batch norm keeps the statistics that it starts with, and uses only those."""
    freeze_patch_embedding: bool = False
    """Keep a ViT's patch embedding as it starts."""
    grad_checkpointing: bool = False
    """Save memory by running each block again in the backward pass. The run stays the same."""


class Optim(Section):
    name: Literal["sgd", "lars", "adamw", "muon"] = "adamw"
    """`muon` is for weight matrices and filters, with AdamW for the rest."""
    lr: Positive = 1e-3
    """The peak learning rate, before `lr_scaling`."""
    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    """Multiplies `lr` by batch_size / 256, or by its root."""
    final_lr: NotNegative = 0.0
    """Where the cosine decay ends."""
    warmup_epochs: NotNegative | None = None
    """Linear warm-up; null is a tenth of the run, and at most 10 epochs."""
    weight_decay: NotNegative = 1e-4
    """Decoupled for AdamW and Muon; added to the gradient for SGD and LARS."""
    final_weight_decay: NotNegative | None = None
    """If set, weight decay moves to this along a cosine."""
    decay_1d: bool = False
    """Decay biases and norm parameters too. LARS never does."""
    momentum: Annotated[Share, Field(lt=1)] = 0.9
    """Momentum of SGD, LARS and Muon; AdamW's first beta."""
    beta2: Annotated[Share, Field(lt=1)] = 0.999
    """AdamW's second beta."""
    trust: Positive = 0.001
    """LARS's trust coefficient."""
    clip_grad_norm: Annotated[Threshold, Field(gt=0)] | None = None
    """Greatest norm of the whole gradient."""
    layer_decay: Annotated[Share, Field(gt=0)] = 1.0
    """Each backbone block's learning rate is this times that of the block after it."""
    freeze_backbone_epochs: Threshold = 0.0
    """Train only the heads for this long. The backbone then has a warm-up of its own."""
    relative_lr: bool = False
    """The backbone's rate is multiplied by its starting weights' size; not for SGD or LARS."""


class Train(Section):
    batch_size: Annotated[Count, Field(ge=2)] = 256
    """Images per step over all ranks."""
    chunk_size: Count | None = None
    """Most images per backbone pass over all ranks; null is `batch_size`."""
    epochs: Positive = 100.0
    """An epoch is floor(samples / batch_size) steps."""
    steps: Count | None = None
    """Replaces `epochs`, unless that is set later, as by an override."""
    branch_from: PathOrBucket | None = None
    """A run or checkpoint whose whole state starts this one, with another `optim` or length."""
    continue_from: PathOrBucket | None = None
    """As that, but on any data: its backbone, heads and teacher start this run at step 0."""
    stop_at_step: Count | None = None
    """Pause after this step. The schedule does not change."""
    precision: Literal["auto", "bf16", "fp32", "fp64"] = "auto"
    """`auto` is bf16 where the hardware does it natively, else fp32."""
    compile: bool | Literal["auto"] = "auto"
    """`torch.compile` of views, backbone, heads and loss; `auto` is on for long runs on CUDA."""
    replay: bool | Literal["auto"] = "auto"
    """Record a step once and replay it. `auto` waits for a check on a GPU, and so is off."""
    timeout: Annotated[float, Field(ge=1, le=10**6)] = 600.0
    """Seconds that a rank waits for the others."""


class Checkpoint(Section):
    every_steps: Count | None = None
    """Besides `every_minutes`, milestones, a pause, a stop signal and the end."""
    every_minutes: Annotated[Threshold, Field(gt=0)] | None = 10.0
    """Time between saves."""
    keep: Count = 2
    """How many of the newest stay."""
    milestones: Whole = 5
    """Evenly spaced over the run, and never pruned."""
    outage_minutes: NotNegative = 60.0
    """How long a run goes on while its bucket takes no upload."""


class Eval(Section):
    train: Sources | None = None
    """Data with labels or masks, for the kNN bank and the probes, in any form of `data.train`."""
    test: Sources | None = None
    """Labelled data that is scored. For a model with a text tower, it may have captions instead."""
    label_field: str | None = None
    """Take labels from this field of each sample's JSON (`a.b` goes deeper), not from `.cls`."""
    text_field: str | None = None
    """As `data.text_field`, for the data that is scored; null follows that."""
    prompts: Prompts = ["a photo of a {}."]  # noqa: RUF012
    """Templates for zero-shot scores, with `{}` for the class's name. Several are averaged."""
    every_epochs: NotNegative | None = 1.0
    """Also before the first step and after the last. 0 or null turns evaluation off."""
    k: Count | None = None
    """Neighbours that vote; null is the root of the bank's size, at most a mean class and 200."""
    fit: Literal["crop", "pad", "stretch"] = "crop"
    """`pad` and `stretch` keep the whole image instead of its centre. Masks always stretch."""
    batch_size: Count = 128
    """Images per backbone pass on each rank."""
    probe_epochs: Annotated[Count, Field(le=10**6)] = 30
    """Passes of the linear probe over the features; small sets get at least 1,000 steps."""
    focal_gamma: NotNegative = 0.0
    """Above 0, the probe uses focal loss."""
    part_size: Count = 4096
    """Images per Parquet file of `embed`. With `patches`, the default shrinks to 256 MB a file."""
    maps: PathOrBucket | None = None
    """A folder into which `embed` draws each scene's features as a map."""
    patches: bool = False
    """`embed` also writes each image's grid of patch features."""


class Log(Section):
    every_steps: Count = 10
    """And always the first and the last step."""
    sample_keys: bool = False
    """Add each logged step's sample keys to `metrics.jsonl`."""
    health: bool = True
    """Measures of the features that need no labels, and their warnings."""
    pictures: bool = True
    """Augmented pairs and nearest neighbours in the report."""
    tensorboard: bool = False
    """Also write event files to `tensorboard/` in the run folder."""
    profile_at_step: Count | None = None
    """Record a profiler trace of this step and the next two."""


class WandB(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows `WANDB_MODE`; without it, online if logged in, else offline."""
    project: str | None = None
    """null is `WANDB_PROJECT`, else `dist-ssl`."""
    entity: str | None = None
    """The team or user."""
    name: str | None = None
    """null is the run folder's name."""
    group: str | None = None
    """The W&B group."""
    tags: Names = []  # noqa: RUF012
    """The W&B tags."""
    images: bool = False
    """Pictures of your data leave the machine only when this is true."""
    artifact: bool = False
    """Upload the final backbone."""


class Config(Section):
    run_dir: PathOrBucket | None = None
    """A folder, `s3://` or `gs://`; null is `runs/<config name>-<hash of the fixed settings>`."""
    seed: Whole = 0
    """Decides the first weights, the order and the views."""
    data: Data = Data()
    views: Views = Views()
    model: Model = Model()
    method: SerializeAsAny[MethodSettings]
    optim: Optim = Optim()
    train: Train = Train()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()
    wandb: WandB = WandB()
    _provenance: Provenance = PrivateAttr(Provenance())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and vars(self) == vars(other)

    @model_validator(mode="after")
    def _settings_agree(self) -> "Config":
        if (start := self.views.start_size or 0) > self.views.size:
            raise ValueError(
                f"views.start_size ({start}) must not exceed views.size ({self.views.size}). "
                "Lower it, or set it to null"
            )
        if self.train.branch_from and self.train.continue_from:
            raise ValueError("Set one of train.branch_from and train.continue_from to null")
        if self.views.small_crops and self.views.small_min_scale > self.views.min_scale:
            raise ValueError("views.small_min_scale must not exceed views.min_scale")
        if self.views.main_crops == 1 and (self.views.small_crops or self.data.pairs):
            off = "data.pairs=false" if self.data.pairs else "views.small_crops=0"
            raise ValueError(f"Each image gives a single view (views.main_crops). Set {off}")
        return self

    def replacing(self, section: str, **values: Any) -> "Config":
        """A copy with other values in one section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def with_provenance(self, provenance: Provenance) -> "Config":
        config = self.model_copy()
        config._provenance = provenance
        return config

    def meanings(self) -> "list[Config]":
        """This config, then what its command meant in each earlier release."""
        former = self._provenance.former
        return [self, *(config.model_copy(update={"run_dir": self.run_dir}) for config in former)]

    def was_chosen(self, key: str) -> bool:
        """By the user's own file, dict or overrides, and not by a preset or a default."""
        return key in self._provenance.chosen

    def is_open(self, key: str) -> bool:
        """Whether its value is only a preset's or a default."""
        return key not in self._provenance.chosen | self._provenance.recorded

    def inherited_settings(self) -> list[str]:
        """Log lines on the values that a preset or base chose for another method."""
        return self._provenance.describe_inherited(self.saved())

    def saved(self) -> dict[str, Any]:
        """The form that is stored and logged: no credentials, and no `stop_at_step`."""
        return redact_tree(self.model_dump(mode="json", exclude={"train": {"stop_at_step"}}))


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
