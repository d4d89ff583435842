import jax
import numpy as np
import pytest

from carjax.data.augmentation import Augmentation, flip_boxes, move_boxes

KEY = jax.random.key(0)
NOISE = np.random.default_rng(0).integers(256, size=(16, 48, 48, 3)).astype(np.uint8)


def bright_box(image):
    rows, columns = np.nonzero(np.asarray(image)[..., 0] > 128)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / len(image)


@pytest.mark.parametrize(
    "change",
    [
        {"rotation": 30},
        {"quarter_turns": 1},
        {"translation": 0.15},
        {"crop": 0.4},
        {"crop": 0.3, "rotation": 20, "translation": 0.05},
    ],
)
def test_boxes_follow_every_geometric_change(change):
    images = np.zeros((16, 100, 100, 3), np.uint8)
    images[:, 30:55, 35:70] = 255
    boxes = np.tile([0.35, 0.3, 0.7, 0.55], (16, 1, 1))
    moved, motions = jax.jit(Augmentation(**change))(KEY, images)
    expected = np.array([bright_box(image) for image in moved])
    assert abs(expected - boxes[:, 0]).max() > 0.03
    np.testing.assert_allclose(move_boxes(boxes, motions)[:, 0], expected, atol=0.015)


def test_quarter_turns_are_numpys():
    turned, _ = Augmentation(quarter_turns=1)(KEY, NOISE)
    turns = [
        [k for k in range(4) if np.allclose(np.rot90(a, k), b, atol=0.05)]
        for a, b in zip(NOISE, turned, strict=True)
    ]
    assert {k for (k,) in turns} == {1, 2, 3}


def test_a_flip_mirrors_boxes_and_swaps_left_and_right():
    flipped = np.array([True, False])
    boxes = np.tile([[0.1, 0, 0.2, 1], [0.5, 0, 0.6, 1], [0, 0, 0.3, 1]], (2, 1, 1))
    mirrored = flip_boxes(boxes, ["left_light", "right_light", "hood"], flipped)
    np.testing.assert_allclose(
        mirrored, [[[0.4, 0, 0.5, 1], [0.8, 0, 0.9, 1], [0.7, 0, 1, 1]], boxes[1]], atol=1e-6
    )


def test_changes_of_the_pixels_do_what_they_say():
    gray = np.full_like(NOISE, 128)
    assert np.std(Augmentation(noise=0.04)(KEY, gray)[0]) == pytest.approx(0.04 * 255, rel=0.02)
    assert not np.ptp(np.asarray(Augmentation(grayscale=1)(KEY, NOISE)[0]), axis=-1).any()
    erased = (Augmentation(erasing=1)(KEY, gray)[0] != 128).mean((1, 2, 3))
    assert 0.01 < erased.min() <= erased.max() < 0.35
    blurred, _ = Augmentation(motion_blur=0.2)(KEY, NOISE)
    assert blurred.std() < 0.7 * NOISE.std()
    assert blurred.mean() == pytest.approx(NOISE.mean(), abs=1)


def test_mixup_returns_each_photos_own_share():
    mixed, own = Augmentation(mixup=1).mix(KEY, NOISE.astype(np.float32))
    np.testing.assert_allclose(mixed[3], own[3] * NOISE[3] + (1 - own[3]) * NOISE[2], atol=1e-3)
