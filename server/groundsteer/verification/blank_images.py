"""Detects an image with no marks. A small model cannot tell one from a document by a yes/no question."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, uniform_filter

MAX_SIDE_LENGTH = 1024
# Ink differs from its surroundings by this many grey levels, and by this multiple of the noise level.
MIN_INK_CONTRAST, MIN_NOISE_MULTIPLE = 4, 9
# Above this, the median difference is texture or dense text rather than noise.
MAX_NOISE_LEVEL = 3
SURROUNDINGS_SIZE = 15


def is_blank_image(image: Image.Image) -> bool:
    """Return whether `image` has nothing but a smooth background, noise and ruled lines."""
    image = image.convert("RGB")
    image.thumbnail((MAX_SIDE_LENGTH, MAX_SIDE_LENGTH))
    # Each channel separately, because coloured text can have the brightness of its background.
    for channel in image.split():
        smoothed = gaussian_filter(np.asarray(channel, np.float32), 1)
        detail = smoothed - uniform_filter(smoothed, SURROUNDINGS_SIZE)
        for axis in (1, 0):
            detail -= np.median(detail, axis, keepdims=True)
        # At the border, the filters average fewer pixels.
        contrast = np.abs(detail[2:-2, 2:-2] if min(detail.shape) > 4 else detail)
        noise_level = min(np.median(contrast), MAX_NOISE_LEVEL)
        if contrast.max() > max(MIN_INK_CONTRAST, MIN_NOISE_MULTIPLE * noise_level):
            return False
    return True
