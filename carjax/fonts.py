"""The font for names that are drawn on photos."""

from importlib.util import find_spec
from pathlib import Path

from PIL import ImageFont


def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Loads Matplotlib's copy of DejaVu Sans. Pillow's own font has no accented letters."""
    matplotlib = find_spec("matplotlib")  # Importing it would take half a second.
    assert matplotlib and matplotlib.origin
    fonts = Path(matplotlib.origin).parent / "mpl-data/fonts/ttf"
    return ImageFont.truetype(fonts / "DejaVuSans.ttf", size)
