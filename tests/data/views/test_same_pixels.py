"""Stored runs resume on the very pixels of version 0.1.0, whose recipe is written out here."""

import io
import struct

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from dist_ssl.config.schema import Views
from dist_ssl.data.decoding.images import BadImage, Photo
from dist_ssl.data.views.geometry import RandomCrops, crop_box
from dist_ssl.randomness import Purpose, uniforms
from tests.rigs.files import encode

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
# sRGB under another name, with red and green exchanged.
OTHER = SRGB.tobytes().replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
OTHER = OTHER.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")


def reference(content, views, seeds):
    image = Image.open(io.BytesIO(content))
    sideways = image.getexif().get(0x0112, 1) > 4
    width, height = image.size[::-1] if sideways else image.size
    draws = uniforms(seeds, Purpose.CROP, 25).tolist()
    scales = [(views.min_scale, 1)] * 2 + [(views.small_min_scale, views.min_scale)]
    boxes = [crop_box(width, height, scales[min(n, 2)], drawn[3:]) for n, drawn in enumerate(draws)]
    spare = min(
        min(box[2] - box[0], box[3] - box[1]) / size
        for box, size in zip(boxes, views.sizes, strict=True)
    )
    if spare >= 2:
        image.draft(None, tuple(max(1, int(side / spare)) for side in image.size))
    image = ImageOps.exif_transpose(image)
    if image.info.get("icc_profile") == OTHER and image.mode != "CMYK":
        image = ImageCms.profileToProfile(image.convert("RGB"), io.BytesIO(OTHER), SRGB)
    image = image.convert("RGB")
    factors = (image.width / width, image.height / height) * 2
    for box, size, own in zip(boxes, views.sizes, draws, strict=True):
        box = tuple(round(side * factor) for side, factor in zip(box, factors, strict=True))
        if views.size <= 64:
            view = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box))
        else:
            crop = torch.from_numpy(np.array(image.crop(box).convert("RGBX")))[None]
            view = torch.nn.functional.interpolate(
                crop.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True
            )
            view = view[0, :3].permute(1, 2, 0).numpy()
        view = view[:, ::-1] if own[0] < views.flip else view
        view = view[::-1] if own[1] < views.vertical_flip else view
        yield np.rot90(view, int(4 * own[2]) * views.quarter_turns)


def noise(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def assert_same(content, views, seed):
    seeds, cutter = seed + np.arange(len(views.sizes)), RandomCrops(views)
    ours = cutter.cut(Photo(content), cutter.draws(seeds[None])[0])
    for view, expected in zip(ours, reference(content, views, seeds), strict=True):
        assert np.array_equal(view, expected)


def test_the_profile_changes_colours():
    red = encode(Image.new("RGB", (8, 8), "red"), "JPEG", icc_profile=OTHER)
    assert Photo(red).array()[0, 0].argmax() == 1


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(*[st.integers(1, 40) | st.integers(280, 700)] * 2),
    form=st.sampled_from(["RGB JPEG", "RGB JPEG", "L JPEG", "CMYK JPEG", "RGB PNG"]),
    options=st.fixed_dictionaries(
        {"subsampling": st.integers(0, 2), "progressive": st.booleans()},
        optional={"icc_profile": st.sampled_from([OTHER, SRGB.tobytes(), b"junk"])},
    ),
    orientation=st.none() | st.integers(1, 8),
    views=st.builds(
        Views,
        size=st.sampled_from([8, 32, 64, 65, 70, 224]),
        min_scale=st.sampled_from([0.08, 0.6]),
        vertical_flip=st.just(0.5),
        quarter_turns=st.booleans(),
        small_crops=st.integers(0, 1),
    ),
)
def test_views_are_those_of_the_first_release(seed, shape, form, options, orientation, views):
    mode, kind = form.split()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    # Pillow guesses too little room for progressive noise of a high quality.
    content = encode(
        noise(seed, *shape).convert(mode), kind, quality=40, compress_level=0, **options
    )
    assert_same(content, views, seed)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(place=st.floats(0, 1), value=st.none() | st.integers(0, 255), progressive=st.booleans())
def test_a_damaged_jpeg_is_read_or_refused_as_by_pillow(place, value, progressive):
    content = encode(noise(0, 40, 24), "JPEG", progressive=progressive)
    at = int(place * (len(content) - 1))
    content = content[:at] + (b"" if value is None else struct.pack("B", value) + content[at + 1 :])
    try:
        expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    except OSError:
        expected = None
    try:
        assert np.array_equal(Photo(content).array(), expected)
    except BadImage:
        assert expected is None
