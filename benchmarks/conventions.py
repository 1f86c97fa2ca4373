"""Our losses and their gradients against lightly's, in float64."""

import torch

from benchmarks.inputs import Inputs
from dist_ssl import losses
from dist_ssl.distributed.collectives import Shares
from dist_ssl.methods.dino import distillation_losses
from dist_ssl.methods.dinov2 import koleo_losses, patch_losses
from dist_ssl.methods.lejepa import lejepa_loss
from dist_ssl.methods.mae import patch_targets


def run(inputs: Inputs) -> None:
    from lightly import loss as lightly
    from lightly.models.utils import normalize_mean_var, patchify

    torch.manual_seed(0)
    rows = torch.randn(64, 16, dtype=torch.float64, requires_grad=True)
    keys, centre = torch.randn_like(rows), torch.randn(16, dtype=torch.float64)
    (first, second), (first_keys, second_keys) = rows.chunk(2), keys.chunk(2)
    cosine = lightly.NegativeCosineSimilarity()

    def against_a_bank(queries: torch.Tensor, own_keys: torch.Tensor) -> torch.Tensor:
        """lightly has MoCo with a queue, not v3. A queue of the other images' keys is the same."""
        each = []
        for row in range(len(queries)):
            criterion = lightly.NTXentLoss(0.2, memory_bank_size=(len(queries) - 1, 16)).double()
            others = torch.cat([own_keys[:row], own_keys[row + 1 :]])
            criterion.memory_bank.bank.copy_(torch.nn.functional.normalize(others))
            each.append(criterion(queries[row : row + 1], own_keys[row : row + 1]))
        return torch.stack(each).mean()

    dino = lightly.DINOLoss(
        16, warmup_teacher_temp_epochs=0, teacher_temp=0.04, student_temp=0.1
    ).double()
    dino.center.copy_(centre)
    student, teacher = rows.view(4, 16, 16), keys[:32].view(2, 16, 16)
    ibot = lightly.IBOTPatchLoss(16, teacher_temp=0.04, student_temp=0.1).double()
    ibot.center.value.copy_(centre)
    patches, targets, masks = rows.view(4, 16, 16), keys.view(4, 16, 16), torch.rand(4, 16) < 0.4
    masks[0] = False
    images = rows.view(4, 4, 8, 8)
    with torch.random.fork_rng():  # lightly's next draw is then the same.
        directions = torch.nn.functional.normalize(torch.randn(16, 1024, dtype=rows.dtype).T)
    pairs = {
        "LeJEPA": (
            lejepa_loss(student, directions, 0.05, Shares((16,), 0)),
            lightly.LeJEPALoss().double()(local_proj=student[2:], global_proj=student[:2]),
        ),
        "SupCon without labels": (
            losses.supervised_contrastive_loss(rows, torch.full((32,), -1), 0.2),
            lightly.NTXentLoss(0.2)(first, second),
        ),
        "MAE's targets": (
            (patch_targets(images, (4, 4)) - keys.view(4, 4, 64)).square().mean(),
            (normalize_mean_var(patchify(images, 4)) - keys.view(4, 4, 64)).square().mean(),
        ),
        "SimCLR": (losses.contrastive_loss(rows, 0.2), lightly.NTXentLoss(0.2)(first, second)),
        "DCL": (losses.decoupled_contrastive_loss(rows, 0.2), lightly.DCLLoss(0.2)(first, second)),
        "BYOL, SimSiam": (
            losses.cosine_sim_loss(keys, rows),
            (cosine(first, second_keys) + cosine(second, first_keys)) / 2,
        ),
        "MoCo v3": (
            losses.query_key_loss(rows, keys, 0.2),
            (against_a_bank(first, second_keys) + against_a_bank(second, first_keys)) / 2,
        ),
        "DINO": (
            distillation_losses(student / 0.1, (teacher - centre) / 0.04).mean(),
            dino(list(teacher), list(student)),
        ),
        "DINOv2's masked patches": (
            patch_losses(patches / 0.1, (targets - centre) / 0.04, masks).mean(),
            ibot(targets[masks], patches[masks], masks.view(4, 4, 4)),
        ),
        "KoLeo": (koleo_losses(rows, Shares((64,), 0)).mean(), lightly.KoLeoLoss()(rows)),
    }
    for name, (ours, theirs) in pairs.items():
        gradients = [
            torch.autograd.grad(loss, rows, retain_graph=True)[0] for loss in (ours, theirs)
        ]
        gaps = (ours - theirs).abs().item(), (gradients[0] - gradients[1]).abs().max().item()
        print(f"=> {name}: loss differs by {gaps[0]:.0e}, gradient by {gaps[1]:.0e}")
        assert max(gaps) < 1e-6
