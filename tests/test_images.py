import io
import struct
import zlib

import cv2
import jax.numpy as jnp
import numpy as np
import pillow_heif
import polars as pl
import pytest
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from carjax.data.images import Cropper, UnreadablePhoto
from carjax.data.photo import Photo, is_photo
from carjax.fonts import load_font

CROPPER = Cropper(32, 0.0, "bilinear")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The red, green and blue primaries in XYZ, adapted to D50.
SRGB_PRIMARIES = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
P3_PRIMARIES = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]


def crop(given, box=None):
    return Photo.open(given).crop(CROPPER, box)


def gradient(width=96, height=64):
    x, y = np.meshgrid(np.linspace(20, 235, width), np.linspace(20, 235, height))
    return Image.fromarray(np.stack([x, y, (x + y) / 2], -1).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    if kind == "HEIF":  # Without the plugin, which carjax must register itself.
        pillow_heif.from_pillow(image).save(content := io.BytesIO(), **options)
    else:
        image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def gap(first, second):
    return np.abs(first.astype(int) - second).mean()


def profile(primaries):
    """The sRGB profile with other primaries. Its description still says sRGB."""
    content = bytearray(SRGB)
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (start,) = struct.unpack_from(">I", content, content.index(tag) + 4)
        struct.pack_into(">3i", content, start + 8, *(round(value * 65536) for value in xyz))
    return bytes(content)


def test_a_whole_photo_of_the_right_size_passes_untouched():
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    photo = Photo.open(encoded(Image.fromarray(pixels)))
    np.testing.assert_array_equal(photo.crop(Cropper(32, 0.1, "bicubic"), (0, 0, 32, 32)), pixels)


def test_the_margin_is_a_fraction_of_the_box_and_stops_at_the_edge():
    assert Cropper(32, 0.1, "bilinear").region((5, 20, 105, 70), 110, 200) == (0, 15, 110, 75)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("RGB", "JPEG"),
        ("CMYK", "JPEG"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
        ("RGB", "WEBP"),
        ("RGB", "AVIF"),
        ("RGB", "HEIF"),
    ],
)
def test_every_mode_and_format_gives_the_same_colors(mode, kind):
    image = gradient().convert(mode, palette=Image.Palette.ADAPTIVE)
    assert gap(crop(encoded(image, kind)), crop(gradient())) < 3


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    gray = gradient().convert("L")
    deep = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    np.testing.assert_array_equal(crop(encoded(deep)), crop(gray))
    assert (crop(encoded(Image.new("RGBA", (9, 9)))) == 255).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_boxes_are_in_the_upright_photo_however_it_is_stored(orientation, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content, box = encoded(gradient(401, 303), kind, exif=exif), (30, 10, 290, 200)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    expected = np.asarray(upright.crop(box).resize((32, 32)))
    (loaded := Image.open(io.BytesIO(content))).load()
    for given in (content, Image.open(io.BytesIO(content)), loaded, Photo(content).image()):
        photo = Photo.open(given)
        assert photo.size == upright.size
        assert gap(photo.crop(CROPPER, box), expected) < 2
        assert gap(photo.crop(CROPPER), np.asarray(upright.resize((32, 32)))) < 3


def test_a_sideways_heic_is_turned_once():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo = Photo(encoded(gradient(), "HEIF", exif=exif.tobytes()))
    assert photo.size == (64, 96)
    assert gap(photo.crop(CROPPER), crop(gradient().rotate(-90, expand=True))) < 3


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    content = bytearray(encoded(gradient()))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadablePhoto, match="limit of 220,000,000 pixels"):
        crop(bytes(content))


@pytest.mark.parametrize("content", [b"", b"text", encoded(gradient(), "JPEG")[:-300]])
def test_a_damaged_file_is_refused(content):
    with pytest.raises(UnreadablePhoto):
        crop(content)


@pytest.mark.parametrize(
    ("box", "reduction"), [(None, 8), ((9, 7, 150, 250), 4), ((1, 2, 60, 50), 1)]
)
@pytest.mark.parametrize(
    "icc_profile", [None, SRGB, profile(SRGB_PRIMARIES), b"damaged"], ids=range(4)
)
def test_an_ordinary_jpeg_is_pillows_reduced_decoding_resized(box, reduction, icc_profile):
    noise = np.random.default_rng(0).integers(256, size=(303, 401, 3), dtype=np.uint8)
    content = encoded(Image.fromarray(noise), "JPEG", icc_profile=icc_profile)
    image = Image.open(io.BytesIO(content))
    image.draft(None, (401 // reduction, 303 // reduction))
    region = tuple(edge / reduction for edge in box or (0, 0, 401, 303))
    expected = image.resize((32, 32), Image.Resampling.BILINEAR, region)
    photo = Photo(content)
    photo.resized(200, 150)  # What was decoded before makes no difference.
    np.testing.assert_array_equal(photo.crop(CROPPER, box), expected)
    np.testing.assert_array_equal(crop(Image.open(io.BytesIO(content)), box), expected)


def test_a_jpeg_in_memory_nearly_matches_its_file(photos):
    content = encoded(Image.open(photos[0]).resize((701, 503)), "JPEG")
    assert gap(crop(content), crop(np.asarray(Image.open(io.BytesIO(content))))) < 0.5


def test_a_file_is_decoded_once_for_each_reduction(monkeypatch):
    sizes = []
    monkeypatch.setattr(ImageFile.ImageFile, "load_end", lambda image: sizes.append(image.size))
    for kind, expected in {"JPEG": [(200, 150), (50, 38)], "BMP": [(400, 300)]}.items():
        sizes.clear()
        photo = Photo(encoded(gradient(400, 300), kind))
        assert photo.resized(160, 120).shape == (120, 160, 3)
        for box in ((0, 0, 70, 70), (200, 100, 300, 200), None, None):
            photo.crop(CROPPER, box)
        assert sizes == expected


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_display_p3_becomes_srgb(kind):
    # The expected color is worked out from the two sets of primaries and sRGB's tone curve.
    stored = np.array([70, 158, 75])
    linear = ((stored / 255 + 0.055) / 1.055) ** 2.4
    linear = linear @ np.array(P3_PRIMARIES) @ np.linalg.inv(SRGB_PRIMARIES)
    expected = 255 * np.where(linear > 0.0031, 1.055 * abs(linear) ** (1 / 2.4) - 0.055, 0)
    image = Image.new("RGB", (64, 64), tuple(stored))
    content = encoded(image, kind, icc_profile=profile(P3_PRIMARIES), quality=95)
    assert gap(stored, expected) > 20
    assert gap(crop(content), expected) < 5
    np.testing.assert_array_equal(crop(Photo(content).image()), crop(content))


def test_every_kind_of_input_gives_the_same_pixels(tmp_path):
    image = gradient(200, 130)
    array, content = np.asarray(image), encoded(image)
    (path := tmp_path / "car.png").write_bytes(content)
    image.save(just_written := io.BytesIO(), "PNG")
    overshot = array / 255
    overshot[0, 0, 0] = 1.001

    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return array

    with path.open("rb") as file:
        files = [path, str(path), content, bytearray(content), memoryview(content), file]
        arrays = [jnp.array(array), jnp.array(array, jnp.bfloat16), Tensor(), array / 255]
        arrays += [array.astype(kind) for kind in ("u2", "i4", "f4")] + [array * np.uint16(257)]
        for given in (*files, just_written, image, *arrays):
            assert is_photo(given)
            np.testing.assert_array_equal(crop(given), crop(image))
    np.testing.assert_array_equal(np.asarray(Photo.open(overshot).image())[1:], array[1:])
    for collection in (tmp_path, [path], array[None], pl.Series([str(path)]), None):
        assert not is_photo(collection)


@pytest.mark.parametrize(("kind", "scale"), [("f4", 1 / 255), ("f4", 1), ("i4", 1), ("u2", 1)])
def test_a_tiff_of_floats_or_wide_integers_is_scaled_by_its_range(kind, scale):
    gray = gradient().convert("L")
    deep = Image.fromarray((np.asarray(gray) * scale).astype(kind))
    np.testing.assert_array_equal(crop(encoded(deep, "TIFF")), crop(gray))


@pytest.mark.parametrize(
    ("lowest", "highest", "kind"),
    [(-1, 1, "f4"), (-2.1, 2.6, "f4"), (0, 4, "f8"), (0, np.nan, "f4"), (0, 4095, "u2")],
)
def test_an_unclear_range_is_refused(lowest, highest, kind):
    with pytest.raises(UnreadablePhoto, match="unclear range"):
        Photo.open(np.linspace(lowest, highest, 300).reshape(10, 10, 3).astype(kind))


def test_sixteen_bit_color_that_holds_eight_bits_is_refused():
    def png(scale):
        return cv2.imencode(".png", np.asarray(gradient())[..., ::-1] * np.uint16(scale))[1]

    np.testing.assert_array_equal(crop(png(257).tobytes()), crop(gradient()))
    with pytest.raises(UnreadablePhoto, match="16 bits"):
        crop(png(1).tobytes())


def test_what_cannot_be_read_rightly_is_refused_with_its_cause(tmp_path):
    (path := tmp_path / "car.jpg").write_bytes(encoded(gradient(), "JPEG"))
    with Image.open(path) as closed:
        pass
    with path.open(encoding="utf-8") as text:
        causes = {
            "RAW": encoded(gradient(), "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: 1}),
            "high dynamic range": encoded(gradient(), "HEIF", transfer_characteristics=16),
            "damaged": encoded(gradient(), "HEIF")[:-100],
            "closed": closed,
            "as text": text,
            "height x width x channels": np.zeros((3, 32, 32)),
            "real numbers": np.full((4, 4), "a"),
            "type int": 3,
        }
        for cause, given in causes.items():
            with pytest.raises(UnreadablePhoto, match=cause):
                crop(given)


@pytest.mark.parametrize("letter", "ŠëÅğ")
def test_the_font_has_accented_letters(letter):
    font = load_font(20)
    assert bytes(font.getmask(letter)) != bytes(font.getmask("\uffff"))
