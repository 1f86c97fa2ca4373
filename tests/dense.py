"""Each loss as its paper writes it, with the whole matrix."""

import torch
import torch.nn.functional as F


def _logits(projs, temperature):
    unit = F.normalize(projs, dim=1)
    rows = torch.arange(len(unit), device=projs.device)
    logits = (unit @ unit.T / temperature).masked_fill(rows[:, None] == rows, -torch.inf)
    return logits, rows.roll(len(unit) // 2)


def nt_xent(projs, temperature, gamma=0):
    losses = F.cross_entropy(*_logits(projs, temperature), reduction="none")
    return losses * (1 - (-losses).exp()) ** gamma if gamma else losses


def decoupled(projs, temperature):
    logits, partners = _logits(projs, temperature)
    negatives = logits.scatter(1, partners[:, None], -torch.inf)
    return negatives.logsumexp(1) - logits.gather(1, partners[:, None])[:, 0]


def query_key(queries, keys, temperature):
    (q1, q2), (k1, k2) = F.normalize(queries).chunk(2), F.normalize(keys.detach()).chunk(2)
    images = torch.arange(len(q1), device=queries.device)
    directions = (q1 @ k2.T / temperature, q2 @ k1.T / temperature)
    return torch.cat([F.cross_entropy(logits, images, reduction="none") for logits in directions])


def cosine(feats, projs):
    return -F.cosine_similarity(projs, torch.cat(feats.detach().chunk(2)[::-1]))


def dino(student, teacher):
    pairs = [(t, s) for t in range(2) for s in range(len(student)) if s != t]
    entropies = [
        F.cross_entropy(student[s], teacher[t].softmax(1), reduction="none") for t, s in pairs
    ]
    return sum(entropies) / len(pairs)


def ibot(student, teacher, masks):
    each = [
        F.cross_entropy(own[mask], target[mask].softmax(1)) if mask.any() else own.new_zeros(())
        for own, target, mask in zip(student, teacher, masks, strict=True)
    ]
    return torch.stack(each)


def koleo(features):
    unit = F.normalize(features)
    distances = (unit[:, None] - unit).norm(dim=2)
    return -(distances.masked_fill(torch.eye(len(unit)).bool(), torch.inf).amin(1) + 1e-8).log()


def supcon(projs, labels, temperature):
    logits, partners = _logits(projs, temperature)
    labels, rows = labels.repeat(2), torch.arange(len(projs))
    positive = (labels[:, None] == labels) & (labels >= 0) & (rows[:, None] != rows)
    positive[rows, partners] = True
    return -logits.log_softmax(1).where(positive, 0).sum(1) / positive.sum(1)


def lejepa(projections, directions, weight):
    t = torch.linspace(-3, 3, 33, dtype=torch.float64)
    normal = (-t.square() / 2).exp()
    empirical = (1j * (projections @ directions.T)[..., None] * t).exp().mean(1)
    sigreg = projections.shape[1] * torch.trapezoid((empirical - normal).abs() ** 2 * normal, t)
    invariance = (projections - projections[:2].mean(0)).square().mean()
    return weight * sigreg.mean() + (1 - weight) * invariance
