"""Four networks, each written once over the layers that a library in `libraries.py` provides."""

from typing import Any


def resnet(lib: Any, x: Any) -> Any:
    """ResNet-18 with the stem for small images."""
    x = lib.relu(lib.norm(lib.conv(x, 64, 3)))
    for width, stride in [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)]:
        y = lib.relu(lib.norm(lib.conv(x, width, 3, stride)))
        y = lib.norm(lib.conv(y, width, 3))
        x = lib.relu(y + (lib.norm(lib.conv(x, width, 1, stride)) if stride > 1 else x))
    return lib.conv(lib.pool(x), 10, 1)


def mobilenet(lib: Any, x: Any) -> Any:
    """MobileNetV2."""
    x, channels = lib.relu(lib.norm(lib.conv(x, 32, 3, 2))), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for width, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = channels if width == 16 else 6 * channels
            y = x if width == 16 else lib.relu(lib.norm(lib.conv(x, hidden, 1)))
            y = lib.relu(lib.norm(lib.conv(y, hidden, 3, stride, groups=hidden)))
            y = lib.norm(lib.conv(y, width, 1))
            x, channels = x + y if (stride, channels) == (1, width) else y, width
    return lib.conv(lib.pool(lib.relu(lib.norm(lib.conv(x, 1280, 1)))), 10, 1)


def unet(lib: Any, x: Any) -> Any:
    def block(x: Any, width: int, stride: int = 1) -> Any:
        x = lib.relu(lib.norm(lib.conv(x, width, 3, stride)))
        return lib.relu(lib.norm(lib.conv(x, width, 3)))

    skips = [block(x, 32)]
    for width in (64, 128, 256):
        skips.append(block(skips[-1], width, 2))
    x = skips.pop()
    for width in (128, 64, 32):
        x = block(lib.concatenate(lib.up(x, width, 2), skips.pop()), width)
    return lib.conv(x, 1, 1)


def discriminator(lib: Any, x: Any) -> Any:
    x = lib.relu(lib.conv(x, 64, 4, 2))
    for width in (128, 256):
        x = lib.relu(lib.norm(lib.conv(x, width, 4, 2)))
    return lib.conv(lib.pool(x), 1, 1)


def gan(lib: Any, noise: Any) -> Any:
    """A DCGAN's generator, from 4x4 noise to 32x32 images, and its discriminator."""
    x = lib.relu(lib.norm(lib.conv(noise, 256, 1)))
    for width in (128, 64):
        x = lib.relu(lib.norm(lib.up(x, width, 4)))
    return discriminator(lib, lib.up(x, 3, 4))


# Each with its channels-last input shape.
NETWORKS = {
    "GAN": (gan, (64, 4, 4, 32)),
    "U-Net": (unet, (8, 64, 64, 3)),
    "ResNet": (resnet, (32, 32, 32, 3)),
    "MobileNet": (mobilenet, (16, 96, 96, 3)),
}
