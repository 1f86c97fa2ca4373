"""The rules by which a source's files become samples."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

from dist_ssl.config.releases import FORMAT_VERSION, Behaviour
from dist_ssl.config.schema import Data
from dist_ssl.data.decoding.images import EVERY_EXTENSION, EXTENSIONS, is_image_name, is_scene_name
from dist_ssl.errors import UserError

ALL = ("all",)


class Selection(NamedTuple):
    """A shard's count and digest hold under one selection, so it is stored with them."""

    # Which images of a sample that has several. With none named, such a sample is refused.
    members: tuple[str, ...] = ()
    # A sample is a group of images.
    groups: bool = False
    # Arrays and DICOM files are passed over.
    photos_only: bool = False
    # A folder's images are its samples, whatever tables lie among them.
    plain_folders: bool = False
    # Tables and labels are read as this version of the stored formats reads them.
    rules: int = FORMAT_VERSION
    # Captions are read, from `text_field` or the usual places, and are part of what the data is.
    captions: bool = False
    text_field: str | None = None
    # Where the masks are, if not in the usual place.
    mask_field: str | None = None

    @classmethod
    def of(cls, settings: Data, *, groups: bool, captions: bool = False) -> Self:
        members = tuple(sorted({name.lower().lstrip(".") for name in settings.member or []}))
        members = members or ALL * settings.pairs
        selection = cls(members, groups and settings.pairs, mask_field=settings.mask_field)
        if not captions:
            return selection
        if selection.groups:
            raise UserError("A caption belongs to one image. Set data.pairs=false.")
        return selection._replace(captions=True, text_field=settings.text_field)

    @classmethod
    def from_json(cls, fields: Sequence) -> Self:
        members, groups, photos_only, plain_folders, *later = fields
        return cls(tuple(members), groups, photos_only, plain_folders, *later or [2])

    @property
    def is_former(self) -> bool:
        """Of work that version 0.2.0 or an earlier one began."""
        return not Behaviour(self.rules).trusts_files

    @property
    def extensions(self) -> frozenset[str]:
        return EXTENSIONS if self.photos_only else EVERY_EXTENSION

    @property
    def cuts_files(self) -> bool:
        """Into tiles and slices."""
        return Behaviour(self.rules).cuts_volumes

    def takes_file(self, name: str) -> bool:
        """For files of their own. A shard holds no scenes or volumes."""
        return is_image_name(name, self.extensions) or (self.cuts_files and is_scene_name(name))

    @property
    def takes_one(self) -> bool:
        return len(self.members) <= 1 and self.members != ALL

    def gives_the_samples_of(self, counted: "Selection") -> bool:
        """Whether a shard that was counted under `counted` need not be counted again."""
        # Where no member had to be named, all members are the same images.
        members = self.members if self.members == ALL and not counted.members else counted.members
        return self == counted._read_as(self)._replace(
            members=members, plain_folders=self.plain_folders
        )

    def over(self, stored: "Selection") -> "Selection":
        """What the user leaves open stays as a manifest or a record has it."""
        if self.members or self.mask_field:
            return self
        return stored._read_as(self)._replace(groups=False)

    def _read_as(self, other: "Selection") -> "Selection":
        return self._replace(
            rules=other.rules, captions=other.captions, text_field=other.text_field
        )


# What version 0.1.0 did. The work that it began, and its manifests, keep their samples.
AS_RELEASED = Selection(ALL, photos_only=True, plain_folders=True, rules=2)
OF_FIRST_MANIFESTS = Selection(ALL, photos_only=True)


class Unfit(UserError):
    """A sound file that these settings cannot make samples of, as words that follow its name."""


@contextmanager
def naming_unfit(location: str) -> Iterator[None]:
    try:
        yield
    except Unfit as words:
        raise UserError(f"{location} {words}") from None


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
    return ", ".join(name[:200] for name in names[:8]) + more
