"""Which scores the sets under `eval` give, for `eval` and for a run alike."""

from typing import Any, NamedTuple

from torch import Tensor

from dist_ssl.config.schema import Config, Eval
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading import captions
from dist_ssl.data.loading.labels import has_classes
from dist_ssl.data.loading.masks import has_masks
from dist_ssl.distributed.world import World
from dist_ssl.evaluation import leaks
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.head_scores import HeadScore, HeadScorer
from dist_ssl.evaluation.knn import KnnScore, knn_score
from dist_ssl.evaluation.labelled import extract_classes, open_labelled_sets, open_set
from dist_ssl.evaluation.mask_survey import Masked, find_masks
from dist_ssl.evaluation.patch_probe import probe_score
from dist_ssl.evaluation.retrieval import Retrieval, extract_captioned, retrieve
from dist_ssl.evaluation.segmentation import MaskScore
from dist_ssl.evaluation.zero_shot import are_words, zero_shot_scores
from dist_ssl.runs.scores import KNN, MIOU

# The sets' names. With captions a set may have other samples, so it is then opened apart.
BANK, TEST, CAPTIONED = "eval.train", "eval.test", "Captions"
Sets = dict[str, Dataset]


class MaskedSets(NamedTuple):
    """For the patch probe."""

    train: Masked
    test: Masked
    # Whether whole images have classes too.
    has_classes: bool


class Scores(NamedTuple):
    row: dict[str, Any]
    # (n, D): this rank's part of the images that were scored.
    features: Tensor
    retrieval: Retrieval | None
    # How many images were scored, on all ranks.
    images: int
    masks: MaskScore | None = None
    head: HeadScore | None = None


def open_sets(
    config: Config,
    world: World,
    trained_on: Dataset | None = None,
    *,
    has_text: bool = False,
    has_head: bool = False,
) -> Sets:
    """A model with a text tower or a head needs no bank. May raise Unscorable. A collective."""
    settings = config.eval
    captioned: Sets = {}
    if not has_text:
        _refuse_text_settings(config)
        if has_head and settings.test and not settings.train:
            test = open_set(config, "test", world, trained_on)
            if trained_on:
                world.on_first(lambda: leaks.check_listings(config, trained_on, test))
            return {TEST: test}
    elif settings.train or settings.test:
        name = "test" if settings.test else "train"
        captioned, is_labelled = _open_with_captions(config, name, world, trained_on)
        if not is_labelled:
            config = config.replacing("eval", **{name: None})
        if not config.eval.train:
            alone = {TEST: open_set(config, name, world, trained_on)} if is_labelled else {}
            return alone | captioned
    labelled = open_labelled_sets(config, world, trained_on)
    return dict(zip((BANK, TEST), labelled, strict=False)) | captioned


def masked_sets(sets: Sets, config: Config, world: World) -> MaskedSets | None:
    """None if the sets are scored without masks. May raise Unscorable. A collective."""
    if BANK not in sets or not world.on_first(lambda: has_masks(sets[BANK], config.data)):
        return None
    data, field = config.data, config.eval.label_field
    is_labelled = world.on_first(lambda: has_classes(sets[BANK], data, field))
    if is_labelled and not world.on_first(lambda: has_masks(sets.get(TEST, sets[BANK]), data)):
        return None
    found = find_masks(_labelled(sets), config, world)
    train, test = found if TEST in sets else found[0].split()
    return MaskedSets(train, test, is_labelled)


def knn_of(extractor: Extractor, sets: Sets, masked: MaskedSets | None) -> KnnScore | None:
    """None if there is no bank with classes. May raise Unscorable. A collective."""
    if BANK not in sets or (masked and not masked.has_classes):
        return None
    try:
        return knn_score(extractor, list(_labelled(sets).values()))
    except Unscorable as error:
        if not masked:
            raise
        # Beside masks, sub-folders are as often sites or patients as classes.
        extractor.say_once(f"Only the masks are scored. {error}")
        return None


def head_scorer(sets: Sets) -> HeadScorer:
    name = TEST if TEST in sets else BANK
    return HeadScorer(name, sets[name])


def take_scores(
    extractor: Extractor,
    sets: Sets,
    knn: KnnScore | None,
    masked: MaskedSets | None,
    head: HeadScore | None = None,
) -> Scores:
    """`knn` is that of `knn_of`. May raise Unscorable. A collective."""
    if head and BANK not in sets:
        return Scores(head.row, head.features, None, head.images, head=head)
    row: dict[str, Any] = dict(head.row) if head else {}
    test = masks = None
    if masked:
        masks = probe_score(extractor, masked.train, masked.test)
        row |= {MIOU.key: masks.miou, MIOU.error_key: masks.error}
        row["pixel_accuracy"] = masks.pixel_accuracy
    if knn:
        row |= {KNN.key: knn.top1, KNN.error_key: knn.error}
        test, classes = knn.test, knn.classes
    elif TEST in sets and not masked:
        (test,), classes = extract_classes(extractor, {"test": sets[TEST]})
    if test and extractor.text:
        if are_words(classes):
            row |= zero_shot_scores(extractor, test, classes)
        else:
            _do_without_zero_shot(extractor, classes[0], is_needed=list(sets) == [TEST])
    if CAPTIONED in sets:
        part = extract_captioned(extractor, sets[CAPTIONED])
        retrieval = retrieve(part, extractor.world)
        return Scores(retrieval.scores | row, part.images, retrieval, retrieval.images, masks)
    if masks:
        return Scores(row, masks.features, None, masks.images, masks, head)
    assert test
    return Scores(row, test.features, None, test.total, head=head)


def _labelled(sets: Sets) -> Sets:
    return {name: sets[name] for name in (BANK, TEST) if name in sets}


def _open_with_captions(
    config: Config, name: str, world: World, trained_on: Dataset | None
) -> tuple[Sets, bool]:
    """The set if it has captions, and whether it has classes, or masks for a probe."""
    settings = config.eval
    field = settings.text_field or config.data.text_field
    config = config.replacing("data", text_field=field)
    dataset, data = open_set(config, name, world, trained_on, captions=True), config.data
    is_labelled = world.on_first(lambda: has_classes(dataset, data, settings.label_field))
    if settings.train and not is_labelled:
        is_labelled = world.on_first(lambda: has_masks(dataset, data))
    if world.on_first(lambda: captions.has_captions(dataset, data)):
        return {CAPTIONED: dataset}, is_labelled
    if is_labelled and not settings.text_field:
        return {}, True
    lacks = "no captions" if is_labelled else "fewer than two classes, and no captions"
    raise Unscorable(f"eval.{name} has {lacks}{captions.where(field, 'eval.text_field')}")


def _refuse_text_settings(config: Config) -> None:
    for name in ("prompts", "text_field"):
        if getattr(config.eval, name) != getattr(Eval(), name):
            raise Unscorable(
                f"eval.{name} would have no effect: the model has no text tower. Leave it out."
            )


def _do_without_zero_shot(extractor: Extractor, example: str, *, is_needed: bool) -> None:
    cause = (
        f"Zero-shot scores need classes with names, and {example} is a number. Name the folders or "
        "labels in words, or take names from a column or JSON field with eval.label_field."
    )
    if is_needed:
        raise Unscorable(cause)
    extractor.say_once(cause)
