"""Fine-tuning on the labels of whole images."""

from typing import Annotated, ClassVar

from pydantic import Field
from torch import nn

from dist_ssl.config.fields import Share
from dist_ssl.errors import UserError
from dist_ssl.methods.base import Chunk, Clock, Encoded, Networks
from dist_ssl.methods.supervised import Supervised
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.task_heads import Classes, HeadSpec


class Classify(Supervised):
    takes_labels = True

    class Settings(Supervised.Settings):
        # With smaller crops, a small backbone ends below its probe on whole images.
        views: ClassVar = Supervised.Settings.views | {"min_scale": 0.85}

        label_smoothing: Annotated[Share, Field(lt=1)] = 0.1

    def suit_classes(self, classes: Classes, backbone: nn.Module, spec: BackboneSpec) -> None:
        if self.settings.hidden_dim:
            raise UserError("The head of classify is one linear layer. Set method.hidden_dim=null.")
        self.add_head(HeadSpec(classes, self.feature_dim))

    def encode(self, networks: Networks, chunk: Chunk, clock: Clock) -> Encoded:
        assert chunk.labelled is not None
        pooled = networks.student(chunk.main).pooled
        return self.scored(pooled, self.head(pooled), chunk.main.labels, chunk.labelled)
