"""Random changes to training photos, made on the device inside the jitted step."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates

LUMA = (0.299, 0.587, 0.114)
BLUR_TAPS = 5


@dataclass(frozen=True)
class Augmentation:
    """The strength of each change, where zero is off. Flips are made while loading instead.

    That lets both views of a photo be cached.
    """

    rotation: float = 0  # At most this many degrees, either way.
    quarter_turns: float = 0  # The chance of a turn by 90, 180 or 270 degrees.
    translation: float = 0  # At most this fraction of the side.
    crop: float = 0  # A random resized crop cuts away at most this fraction of the area.
    noise: float = 0  # Gaussian, with this deviation as a fraction of the pixels' range.
    motion_blur: float = 0  # A streak of at most this fraction of the side.
    grayscale: float = 0  # The chance of losing all color.
    erasing: float = 0  # The chance of a rectangle being painted over with noise.
    mixup: float = 0  # The parameter of the Beta distribution of the weights.

    def __bool__(self) -> bool:
        return any(astuple(self))

    def __call__(self, key: jax.Array, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns float images from 0 to 255, and each one's affine map for `move_boxes`."""
        return jax.vmap(self._change)(jax.random.split(key, len(images)), images.astype(float))

    def mix(self, key: jax.Array, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Mixup: blends each image with the one before it. Also returns each one's own weight."""
        own = jax.random.beta(key, self.mixup, self.mixup, (len(images),))
        own = jnp.maximum(own, 1 - own)
        others = jnp.roll(images, 1, axis=0)
        return others + own[:, None, None, None] * (images - others), own

    def _change(self, key: jax.Array, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        move, blur, gray, noise, erase = jax.random.split(key, 5)
        motion = jnp.eye(3)
        if self.rotation or self.quarter_turns or self.translation or self.crop:
            motion = self._random_motion(move)
            image = _warp(image, jnp.linalg.inv(motion))
        if self.motion_blur:
            image = _streak(image, jax.random.ball(blur, 2) * self.motion_blur)
        if self.grayscale:
            luma = (image * jnp.array(LUMA)).sum(-1, keepdims=True)
            image = jnp.where(jax.random.uniform(gray) < self.grayscale, luma, image)
        if self.noise:
            image += 255 * self.noise * jax.random.normal(noise, image.shape)
        if self.erasing:
            image = _erase(erase, image, self.erasing)
        return image.clip(0, 255), motion

    def _random_motion(self, key: jax.Array) -> jax.Array:
        """Draws an affine map of (x, y, 1), where the photo spans -1/2 to 1/2."""
        tilt, turn, turns, area, aspect, *places = jax.random.uniform(key, (9,))
        angle = jnp.deg2rad((2 * tilt - 1) * self.rotation)
        angle += (turn < self.quarter_turns) * (1 + jnp.floor(3 * turns)) * jnp.pi / 2
        stretch = (4 / 3) ** ((aspect - 0.5) * bool(self.crop))
        window = jnp.minimum(jnp.sqrt(1 - area * self.crop) * jnp.array([stretch, 1 / stretch]), 1)
        window_place, shift = jnp.array(places).reshape(2, 2) - 0.5
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        linear = jnp.array([[cos, -sin], [sin, cos]]) / window
        offset = 2 * self.translation * shift - (linear * window_place * (1 - window)).sum(-1)
        return jnp.eye(3).at[:2, :2].set(linear).at[:2, 2].set(offset)


def flip_boxes(boxes: jax.Array, parts: Sequence[str], flipped: jax.Array) -> jax.Array:
    """Mirrors normalized boxes [photo, part, 4]. A left part becomes the right one."""
    opposites = [
        part.replace("left", "right") if "left" in part else part.replace("right", "left")
        for part in parts
    ]
    order = [
        parts.index(opposite) if opposite in parts else n for n, opposite in enumerate(opposites)
    ]
    x1, y1, x2, y2 = jnp.unstack(boxes[:, jnp.array(order)] if parts else boxes, axis=-1)
    return jnp.where(flipped[:, None, None], jnp.stack([1 - x2, y1, 1 - x1, y2], -1), boxes)


def move_boxes(boxes: jax.Array, motions: jax.Array) -> jax.Array:
    """Returns the axis-aligned boxes around moved ones [photo, part, 4], clipped to the photo."""
    corners = boxes[..., jnp.array([[0, 1], [2, 1], [0, 3], [2, 3]])] - 0.5
    moved = jnp.einsum("nij,npcj->npci", motions[:, :2, :2], corners, precision="highest")
    moved += motions[:, None, None, :2, 2] + 0.5
    return jnp.concatenate([moved.min(2), moved.max(2)], -1).clip(0, 1)


def _warp(image: jax.Array, to_source: jax.Array) -> jax.Array:
    side = len(image)
    centers = (jnp.arange(side) + 0.5) / side - 0.5
    x, y = (
        (along_x * centers + along_y * centers[:, None] + offset + 0.5) * side - 0.5
        for along_x, along_y, offset in to_source[:2]
    )
    return jax.vmap(lambda plane: map_coordinates(plane, [y, x], 1, "nearest"), 2, 2)(image)


def _streak(image: jax.Array, streak: jax.Array) -> jax.Array:
    shifts = jnp.linspace(-0.5, 0.5, BLUR_TAPS)[:, None] * streak
    return jax.vmap(lambda shift: _warp(image, jnp.eye(3).at[:2, 2].set(shift)))(shifts).mean(0)


def _erase(key: jax.Array, image: jax.Array, chance: float) -> jax.Array:
    whether, extent, place, paint = jax.random.split(key, 4)
    size = jax.random.uniform(extent, (2, 1), minval=0.15, maxval=0.55)
    start = jax.random.uniform(place, (2, 1)) * (1 - size)
    along = jnp.linspace(0, 1, len(image))
    rows, columns = (along >= start) & (along < start + size)
    covered = (rows[:, None] & columns & (jax.random.uniform(whether) < chance))[..., None]
    return jnp.where(covered, 255 * jax.random.uniform(paint, image.shape), image)
