"""The colours in which masks are drawn."""

import colorsys

import numpy as np

# Each hue is a golden turn from the last, so that no two are near, whatever the number of classes.
_CLASSES = [
    colorsys.hsv_to_rgb((0.08 + 0.618034 * i) % 1, 0.9 - 0.2 * (i % 3), 1 - 0.3 * (i // 5 % 2))
    for i in range(255)
]

# uint8 RGB for each class number. The first class is black, and the last row, for ignored pixels, is white.
MASK_COLOURS = np.rint(np.array([(0, 0, 0), *_CLASSES, (1, 1, 1)]) * 255).astype(np.uint8)
