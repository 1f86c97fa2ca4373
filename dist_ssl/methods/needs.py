"""What a method needs beside its views. The trainer provides this, and knows no method by name."""

from dataclasses import dataclass
from typing import Self

from dist_ssl.config.methods import (
    CaptionSettings,
    FrozenTeacherSettings,
    MethodSettings,
    method_class,
)


@dataclass(frozen=True)
class Needs:
    labels: bool = False
    masks: bool = False
    captions: bool = False
    # The list of all classes of those labels or masks, and a probe for its head to start from.
    classes: bool = False
    # A frozen teacher's features of each view, made at each step.
    teacher_views: bool = False
    # The towers that do not train.
    locked_images: bool = False
    locked_text: bool = False
    # Features that a teacher or a locked tower makes before the first step.
    stored_images: bool = False
    stored_captions: bool = False

    @classmethod
    def of(cls, settings: MethodSettings) -> Self:
        """Imports the method's class."""
        method = method_class(settings.name)
        needs = {
            "labels": method.takes_labels,
            "masks": method.takes_masks,
            "captions": method.takes_captions,
            "classes": method.takes_classes,
        }
        if isinstance(settings, FrozenTeacherSettings):
            needs["teacher_views"] = settings.teacher_pass == "each_view"
            needs["stored_images"] = settings.teacher_pass == "once"
        if isinstance(settings, CaptionSettings):
            needs["locked_images"] = settings.locks("image")
            needs["locked_text"] = settings.locks("text")
            needs["stored_images"] = settings.stores("image")
            needs["stored_captions"] = settings.stores("text")
        return cls(**needs)

    @property
    def pixels(self) -> bool:
        """False where stored features stand for the backbone itself."""
        return not (self.locked_images and self.stored_images)
