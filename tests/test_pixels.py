import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from carjax.data.files import find_photos
from carjax.data.images import Cropper, UnreadablePhoto

CROPPER = Cropper(32, 0.0, "bilinear")


def gradient(width=96, height=64):
    x, y = np.meshgrid(np.linspace(20, 235, width), np.linspace(20, 235, height))
    return Image.fromarray(np.stack([x, y, (x + y) / 2], -1).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def gap(first, second):
    return np.abs(first.astype(int) - second).mean()


def test_a_whole_photo_of_the_right_size_passes_untouched():
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    crop = Cropper(32, 0.1, "bicubic").from_bytes(encoded(Image.fromarray(pixels)), (0, 0, 32, 32))
    np.testing.assert_array_equal(crop, pixels)


def test_the_margin_is_a_share_of_the_box_and_stops_at_the_edge():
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
    ],
)
def test_every_mode_and_format_gives_the_same_colors(mode, kind):
    image = gradient().convert(mode, palette=Image.Palette.ADAPTIVE)
    assert gap(CROPPER.from_bytes(encoded(image, kind)), CROPPER.from_image(gradient())) < 3


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    gray = gradient().convert("L")
    deep = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    np.testing.assert_array_equal(CROPPER.from_bytes(encoded(deep)), CROPPER.from_image(gray))
    assert (CROPPER.from_bytes(encoded(Image.new("RGBA", (9, 9)))) == 255).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_boxes_are_in_the_upright_photo_however_it_is_stored(orientation, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content, box = encoded(gradient(401, 303), kind, exif=exif), (30, 10, 290, 200)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).crop(box).resize((32, 32))
    assert gap(CROPPER.from_bytes(content, box), np.asarray(expected)) < 2
    assert gap(CROPPER.from_image(Image.open(io.BytesIO(content)), box), np.asarray(expected)) < 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    content = bytearray(encoded(gradient()))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadablePhoto, match="limit of 220,000,000 pixels"):
        CROPPER.from_bytes(bytes(content))


@pytest.mark.parametrize("content", [b"", b"text", encoded(gradient(), "JPEG")[:-300]])
def test_a_damaged_file_is_refused(content):
    with pytest.raises(UnreadablePhoto):
        CROPPER.from_bytes(content)


def test_a_folder_is_read_in_order_without_its_litter_or_its_loops(tmp_path):
    for name in (
        "b/2.JPG",
        "b/._2.JPG",
        "a/Škoda.webp",
        "a/Thumbs.db",
        ".DS_Store",
        "__MACOSX/x.jpg",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert list(find_photos(tmp_path)) == [f"{tmp_path}/a/Škoda.webp", f"{tmp_path}/b/2.JPG"]
