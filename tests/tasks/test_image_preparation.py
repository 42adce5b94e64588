"""Pixel values, against transformers' own processors."""

import io

import numpy as np
import pytest
import transformers
from PIL import Image

from octavo import OctavoError
from octavo.interop.huggingface.image_processor import load_preparation
from octavo.tasks.images import prepare

SQUARE, SHORT = {"height": 20, "width": 20}, {"shortest_edge": 24}


def noise(height, width, channels=3):
    return Image.fromarray(np.random.default_rng(height).integers(0, 256, (height, width, channels), np.uint8))


def encoded(image, kind, **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def processor_of(family, **settings):
    return getattr(transformers, f"{family}ImageProcessorPil")(**settings)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {"size": {"height": 18, "width": 26}}),
        ("ViT", {"size": SQUARE, "do_normalize": False, "do_rescale": False, "resample": 0}),
        ("Bit", {"size": SHORT, "crop_size": SQUARE}),
        ("Bit", {"size": SHORT, "crop_size": {"height": 31, "width": 27}}),
        ("Bit", {"do_resize": False, "crop_size": SQUARE}),
        ("ConvNext", {"size": SHORT}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        *[(family, {}) for family in ("DeiT", "Levit", "PoolFormer", "MobileNetV2", "MobileViT", "CLIP", "Beit")],
    ],
)
def test_pixels_are_the_processors_own(family, settings):
    processor = processor_of(family, **settings)
    preparation = load_preparation(processor, False)
    for size in [(37, 64), (65, 30), (24, 24), (9, 14), (300, 211)]:
        np.testing.assert_array_equal(prepare(noise(*size), preparation), processor(noise(*size)).pixel_values[0])


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("EfficientNet", {}, "include_top"),
        ("ViT", {"size": SHORT}, "one size"),
        ("ViT", {"size": {"shortest_edge": 20, "longest_edge": 30}}, "longest_edge"),
        ("ViT", {"size": SQUARE, "do_pad": True, "pad_size": {"height": 30, "width": 30}}, "do_pad"),
    ],
)
def test_a_step_that_we_lack_is_refused(family, settings, reason):
    with pytest.raises(OctavoError, match=reason):
        load_preparation(processor_of(family, **settings), False)


@pytest.mark.parametrize(("mode", "kind"), [("L", "PNG"), ("1", "PNG"), ("P", "GIF"), ("LA", "PNG"), ("CMYK", "JPEG")])
def test_each_colour_mode_becomes_rgb(mode, kind):
    processor, data = processor_of("Bit", size=SHORT, crop_size=SQUARE), encoded(noise(30, 41).convert(mode), kind)
    expected = processor(Image.open(io.BytesIO(data))).pixel_values[0]
    np.testing.assert_array_equal(prepare(data, load_preparation(processor, False)), expected)


def test_transparency_is_on_white_only_where_the_processor_converts():
    image, converting, plain = noise(30, 41, 4), processor_of("Bit"), processor_of("ViT")
    for processor, given in ((converting, image), (plain, transformers.image_utils.load_image(image))):
        found = prepare(image, load_preparation(processor, False))
        np.testing.assert_array_equal(found, processor(given).pixel_values[0])


def test_sixteen_bits_are_scaled_and_a_rotated_photograph_is_set_upright():
    preparation, grey = load_preparation(processor_of("ViT", size=SQUARE), False), noise(30, 41).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    (exif := Image.Exif())[0x0112] = 6
    rotated = encoded(grey.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)
    for given in (encoded(deep, "PNG"), deep.convert("I"), rotated, Image.open(io.BytesIO(rotated))):
        np.testing.assert_array_equal(prepare(given, preparation), prepare(grey, preparation))


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (b"", "damaged"),
        (encoded(noise(60, 60), "JPEG")[:1500], "truncated"),
        ("absent.png", "'absent.png': No such file"),
        (np.zeros((4, 4, 3)), "not ndarray"),
        (Image.new("F", (4, 4)), "no known range"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (Image.new("RGB", (1, 9000)), "too thin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_says_what_is_wrong(given, reason):
    with pytest.raises(OctavoError, match=reason):
        prepare(given, load_preparation(processor_of("Bit"), False))
