"""Tells from their names which images are one sample's, and which of them count."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from dist_ssl.data.catalogue.masks import is_mask_member
from dist_ssl.data.catalogue.selection import ALL, Selection, Unfit, some

# A name or stem to the key of its sample.
KeyOf = Callable[[str], str]


def stem_of(name: str) -> str:
    return name.rpartition(".")[0]


def first_dot_key(stem: str) -> str:
    """WebDataset's key: the name up to the first dot of its last part."""
    folder, slash, base = stem.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _last_dot_key(stem: str) -> str:
    """For keys with dots of their own, as in `tile.07.mask.png`."""
    folder, slash, base = stem.rpartition("/")
    return folder + slash + base.rsplit(".", 1)[0]


def accompanying_arrays(names: Sequence[str]) -> set[str]:
    """The .npy files that belong to an image of another kind, such as its embedding."""
    arrays = {name for name in names if name[-4:].lower() == ".npy"}
    if not arrays:
        return arrays
    stems = {stem_of(name) for name in names if name not in arrays}
    keys = stems | set(map(first_dot_key, stems))

    def accompanies(stem: str) -> bool:
        # In `7.1.npy` beside `7.0.jpg`, the numbers count the images of a group.
        is_numbered = stem.rpartition(".")[2].isdecimal()
        return stem in keys or (not is_numbered and first_dot_key(stem) in keys)

    return {name for name in arrays if accompanies(stem_of(name))}


def choose(
    names: Sequence[str], described: Collection[str], selection: Selection
) -> tuple[list[bool], KeyOf]:
    """Which of a tar's images count. `described` are the stems with a label or JSON file."""
    if selection.photos_only:
        return [True] * len(names), first_dot_key
    arrays = accompanying_arrays(names)
    images = [name for name in names if name not in arrays]
    several, key_of = _several(images, described)
    if selection.members not in ((), ALL):
        members = (_member(name, key_of) for name in names)
        named = [
            member in selection.members or stem_of(member) in selection.members
            for member in members
        ]
        if any(named):
            return named, key_of
        # The setting also meets evaluation sets, whose samples may be plain images.
        several = several or _sole_role(images)
        if several:
            raise Unfit(
                f"has no member {some(selection.members)}. Its samples hold {some(several)}: "
                "name one of them in data.member."
            )
    masks = masks_among(names, key_of, selection)
    if masks:
        several = [role for role in several if not is_mask_member(role, selection.mask_field)]
        several = _several([name for name in images if name not in masks], described)[0] and several
    if several and not selection.members:
        raise Unfit(
            f"has samples with several images: {some(several)}. Say which to use, as with "
            f"data.member={several[0]}, or take each as an image with data.member=all. If one is "
            f"the mask, name it, as with data.mask_field={several[-1]}."
        )
    return [name not in arrays and name not in masks for name in names], key_of


def masks_among(names: Sequence[str], key_of: KeyOf, selection: Selection) -> dict[str, str]:
    """Each mask's key, by its name. A mask is one only beside another image of its sample."""
    if selection.members == ALL:
        return {}
    masks = {
        name: key_of(stem_of(name))
        for name in names
        if is_mask_member(_member(name, key_of), selection.mask_field)
    }
    with_images = {key_of(stem_of(name)) for name in names if name not in masks} if masks else ()
    return {name: key for name, key in masks.items() if key in with_images}


def used_members(names: Iterable[str], key_of: KeyOf, selection: Selection) -> list[str]:
    """Those of `data.member` that some of these images answer to."""
    if selection.members in ((), ALL):
        return []
    members = {_member(name, key_of) for name in names}
    return sorted((members | set(map(stem_of, members))) & set(selection.members))


def _member(name: str, key_of: KeyOf) -> str:
    return name[len(key_of(stem_of(name))) + 1 :].lower()


def _several(names: Sequence[str], described: Collection[str]) -> tuple[list[str], KeyOf]:
    """The members of samples with several images, and how such samples are keyed."""
    for key_of in (first_dot_key, _last_dot_key):
        if len({key_of(stem_of(name)) for name in names}) == len(names):
            break
        if roles := _roles(names, described, key_of):
            return roles, key_of
    return [], first_dot_key


def _roles(names: Sequence[str], described: Collection[str], key_of: KeyOf) -> list[str]:
    """Members come again from sample to sample, while what follows a mere dot does not."""
    by_key: dict[str, set[str]] = defaultdict(set)
    for name in names:
        by_key[key_of(stem_of(name))].add(_member(name, key_of))
    shared = {key: members for key, members in by_key.items() if len(members) > 1}
    counts = Counter(member for members in shared.values() for member in members)
    recurring = sorted(member for member, count in counts.items() if count > 1)
    numbers = [member for member in recurring if member[:1].isdecimal()]
    # `cat.17.jpg` and `dog.17.jpg` have more numbers than keys; dates and times seldom recur.
    are_few = len(numbers) <= len(shared) and 2 * sum(counts[member] for member in numbers) > len(
        names
    )
    roles = [member for member in recurring if are_few or not member[:1].isdecimal()]
    if len(roles) > 1:
        return roles
    # With one such sample, there is only its own look to go by.
    everywhere = Counter(member for members in by_key.values() for member in members)
    for key, members in shared.items():
        words = [stem_of(member) for member in members]
        is_usual = any(stem_of(member) and everywhere[member] == len(by_key) for member in members)
        if all(word.isalpha() or not word for word in words) and (
            is_usual or (key in described and any(words))
        ):
            return sorted(members)
    return []


def _sole_role(names: Sequence[str]) -> list[str]:
    """Such as `mask.png`, if every image has it."""
    members = {_member(name, first_dot_key) for name in names}
    return (
        [member for member in members if stem_of(member)] if len(members) == 1 < len(names) else []
    )
