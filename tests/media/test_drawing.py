import numpy as np
from recordings import TEXTURE

from surgseg.media.drawing import assign_object_colors, show_overlay, show_timeline


def test_overlay_changes_only_masked_pixels():
    mask = np.zeros(TEXTURE.shape[:2], bool)
    mask[8:24, 4:50] = True
    assert np.array_equal((np.asarray(show_overlay(TEXTURE, {"needle": mask})) != TEXTURE).any(2), mask)


def test_timeline_uses_state_palette():
    image = show_timeline({"left_hold": [(0, 1, "nothing"), (1, 2, "needle")]})
    assert image.getpixel((900, 12)) == (0x33, 0x2C, 0x80)


def test_custom_objects_get_unused_colors():
    assert len(set(assign_object_colors(["clip", "fabric", "hook", "thread", "gauze"]).values())) == 5
