"""A linear classifier on frozen patch features, fitted to each patch's shares of the classes."""

from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ssl.config.mask_classes import UNLABELLED
from dist_ssl.console import counted, still_working
from dist_ssl.data.views.masks import nearest
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import Extractor, join_on_first
from dist_ssl.evaluation.mask_survey import Masked
from dist_ssl.evaluation.segmentation import MaskScore, masked_images, score_masks
from dist_ssl.randomness import permutation

MOST_IMAGES, MOST_PATCHES, MOST_BYTES = 4096, 2**17, 2**29
# A patch's shares are counted at this many points down and across.
_POINTS = 16
# As a share of the labels' entropy, so that it does not drown a class that is very rare.
_WEIGHT_DECAY = 1e-3
_ROWS_AT_ONCE, _ROWS_FOR_WHITENING = 4096, 16384


class PatchProbe(NamedTuple):
    """The same on all ranks."""

    linear: nn.Linear
    # (K,): how many patches' worth of each class it was fitted on.
    counts: Tensor
    # Those of the images that it was fitted on.
    fingerprints: set[int]

    def logits(self, patches: Tensor) -> Tensor:
        """`(N, h, w, D)` to `(N, K, h, w)` logits."""
        return self.linear(patches).movedim(3, 1)


def probe_score(extractor: Extractor, train: Masked, test: Masked) -> MaskScore:
    """May raise Unscorable. A collective."""
    probe = fit_patch_probe(extractor, train)
    score = score_masks(extractor, test, probe.logits, probe.fingerprints)
    if score.overlap:
        extractor.say_once(
            f"Left out {counted(score.overlap, 'image')} of {test.name}, since the patch probe is "
            "fitted on the same pixels."
        )
    return score


def fit_patch_probe(extractor: Extractor, data: Masked) -> PatchProbe:
    """On a fixed sample of the images and their patches. May raise Unscorable. A collective."""
    world, settings = extractor.world, extractor.config.eval
    if (total := len(data.indices)) > MOST_IMAGES:
        extractor.say_once(f"The patch probe is fitted on {MOST_IMAGES:,} of {total:,} images.")
        data = data.only(permutation(total) < MOST_IMAGES)
    features, shares, own = _patches(extractor, data)
    counts = torch.stack(world.gather(shares.sum(0, dtype=torch.float64))).sum(0)
    if counts.count_nonzero() < 2:
        raise Unscorable(
            f"The images of {data.name} that the probe is fitted on hold fewer than two classes."
        )
    features, shares = join_on_first(features, world), join_on_first(shares, world)
    fit = partial(_fit, features, shares, settings.probe_epochs, settings.focal_gamma, world.device)
    with still_working("Fitting the patch probe"):
        weight, bias = world.on_first(fit)
    linear = nn.utils.skip_init(nn.Linear, *weight.shape[::-1], dtype=extractor.dtype)
    linear.load_state_dict({"weight": weight, "bias": bias})
    return PatchProbe(linear.to(world.device), counts, set().union(*world.gather(own)))


def class_shares(mask: np.ndarray, side: int, classes: int) -> Tensor:
    """`(H, W)` to `(side * side, K)`. A row lacks of 1 what is unlabelled in its patch."""
    points = nearest(mask, (0, 0, 1, 1), (1, 1), side * _POINTS)
    patches = np.arange(side**2).reshape(side, side).repeat(_POINTS, 0).repeat(_POINTS, 1)
    cells = UNLABELLED + 1
    counts = np.bincount((patches * cells + points).ravel(), minlength=side**2 * cells)
    return torch.from_numpy(counts.reshape(-1, cells)[:, :classes] / _POINTS**2).float()


def _patches(extractor: Extractor, data: Masked) -> tuple[Tensor, Tensor, list[int]]:
    """This rank's `(n, D)` features and `(n, K)` shares, and its images' fingerprints."""
    side, _, width = extractor.patch_shape
    classes, total, world = len(data.classes), len(data.indices), extractor.world
    most = min(MOST_PATCHES, MOST_BYTES // (4 * (width + classes)))
    each = min(side**2, max(1, most // max(1, total)))
    size = extractor.config.eval.batch_size
    room = each * min(total, size * len(world.share(-(-total // size))))
    features, shares = torch.empty(room, width), torch.empty(room, classes)
    fingerprints, filled = [], 0
    with closing(masked_images(extractor, data, lambda patches: patches.flatten(1, 2))) as images:
        for image in images:
            of_image = class_shares(image.mask, side, classes)
            shuffled = torch.from_numpy(permutation(side**2, image.number))
            chosen = shuffled[of_image[shuffled].any(1)][:each]
            rows = slice(filled, filled + len(chosen))
            features[rows], shares[rows] = image.output[chosen].float().cpu(), of_image[chosen]
            fingerprints.append(image.fingerprint)
            filled = rows.stop
    return features[:filled], shares[:filled], fingerprints


def _fit(
    features: Tensor, shares: Tensor, iterations: int, gamma: float, device: torch.device
) -> tuple[Tensor, Tensor]:
    """`(K, D)` weights and `(K,)` biases for raw features, by L-BFGS on standardised ones.

    Float64 keeps the thread count out of the result.
    """
    features, shares = features.to(device), shares.to(device)
    parts = list(zip(features.split(_ROWS_AT_ONCE), shares.split(_ROWS_AT_ONCE), strict=True))
    totals = shares.sum(0, dtype=torch.float64)
    priors = totals / totals.sum()
    decay = _WEIGHT_DECAY * float(torch.special.entr(priors).sum())
    sample = features[:: -(-len(features) // _ROWS_FOR_WHITENING)].to(torch.float64, copy=True)
    std, mean = torch.std_mean(sample, dim=0, correction=0)
    bias = priors.clamp(min=1e-12).log()
    weight = bias.new_zeros(len(bias), len(mean))
    if not std.isfinite().all():
        return weight.cpu(), bias.cpu()
    std.masked_fill_(std < 1e-6, 1)
    sample.sub_(mean).div_(std)
    # L-BFGS works on weights for whitened features, which it finds in far fewer steps.
    curvature = sample.T @ sample / len(sample)
    curvature.diagonal().add_(30 * decay + 1e-3)
    root = torch.linalg.cholesky(curvature)
    del sample
    optimizer = torch.optim.LBFGS(
        [weight.requires_grad_(), bias.requires_grad_()],
        max_iter=iterations,
        line_search_fn="strong_wolfe",
    )

    def unwhitened() -> Tensor:
        return torch.linalg.solve_triangular(root, weight, upper=False, left=False)

    def loss_and_gradient() -> Tensor:
        optimizer.zero_grad()
        standard = unwhitened()
        raw = standard / std
        shift = bias - raw @ mean
        # A part at a time, so that no activations are kept for all rows.
        leaves = raw.detach().requires_grad_(), shift.detach().requires_grad_()
        loss = penalty = decay / 2 * standard.square().sum()
        for rows, targets in parts:
            part = _summed_loss(F.linear(rows.double(), *leaves), targets, gamma) / totals.sum()
            part.backward()
            loss = loss + part.detach()
        torch.autograd.backward([raw, shift, penalty], [leaves[0].grad, leaves[1].grad, None])
        return loss.detach()

    optimizer.step(loss_and_gradient)
    with torch.no_grad():
        raw = unwhitened() / std
        return raw.cpu(), (bias - raw @ mean).cpu()


def _summed_loss(logits: Tensor, shares: Tensor, gamma: float) -> Tensor:
    """Cross-entropy, or with `gamma` focal loss, of `(N, K)` against `(N, K)`."""
    logs = logits.log_softmax(1)
    if gamma:
        logs = logs * (-logs.expm1()).clamp(min=1e-12) ** gamma
    return -(shares * logs).sum()
