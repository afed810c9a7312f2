"""Networks and blocks, each written once over the layers that a library in `libraries.py` provides."""

import functools
from typing import Any


def imagenet_stem(lib: Any, x: Any) -> Any:
    return lib.relu(lib.max_pool(lib.conv_norm(x, 64, 7, 2)))


def resnet(lib: Any, x: Any, small_images: bool = True) -> Any:
    """ResNet-18."""
    x = lib.relu(lib.conv_norm(x, 64, 3)) if small_images else imagenet_stem(lib, x)
    for width, stride in [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)]:
        y = lib.relu(lib.conv_norm(x, width, 3, stride))
        y = lib.conv_norm(y, width, 3)
        y += lib.conv_norm(x, width, 1, stride) if stride > 1 else x  # in place, where a library can
        x = lib.relu(y)
    return lib.conv(lib.pool(x), 10 if small_images else 1000, 1)


def bottleneck(lib: Any, x: Any, width: int, stride: int = 1, projects: bool = False) -> Any:
    y = lib.relu(lib.conv_norm(x, width, 1))
    y = lib.relu(lib.conv_norm(y, width, 3, stride))
    y = lib.conv_norm(y, 4 * width, 1)
    y += lib.conv_norm(x, 4 * width, 1, stride) if projects else x
    return lib.relu(y)


def resnet50(lib: Any, x: Any) -> Any:
    x = lib.block(imagenet_stem, x)
    for width, blocks, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        x = lib.block(bottleneck, x, width, stride, True)
        for _ in range(blocks - 1):
            x = lib.block(bottleneck, x, width)
    return lib.conv(lib.pool(x), 1000, 1)


def inverted_residual(lib: Any, x: Any, channels: int, width: int, stride: int) -> Any:
    hidden = channels if width == 16 else 6 * channels
    y = x if width == 16 else lib.relu6(lib.conv_norm(x, hidden, 1))
    y = lib.relu6(lib.conv_norm(y, hidden, 3, stride, groups=hidden))
    y = lib.conv_norm(y, width, 1)
    return x + y if (stride, channels) == (1, width) else y


def mobilenet(lib: Any, x: Any, classes: int = 10) -> Any:
    """MobileNetV2."""
    x, channels = lib.relu6(lib.conv_norm(x, 32, 3, 2)), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for width, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            x, channels = lib.block(inverted_residual, x, channels, width, stride), width
    return lib.conv(lib.pool(lib.relu6(lib.conv_norm(x, 1280, 1))), classes, 1)


def unet(lib: Any, x: Any, instance_norm: bool = False) -> Any:
    def two_layers(lib: Any, x: Any, width: int, first_stride: int = 1) -> Any:
        for stride in (first_stride, 1):
            x = lib.conv(x, width, 3, stride)
            x = lib.relu(lib.group_norm(x, width) if instance_norm else lib.norm(x))
        return x

    def upward(lib: Any, x: Any, skip: Any, width: int) -> Any:
        return two_layers(lib, lib.concatenate(lib.up(x, width, 2), skip), width)

    skips = [lib.block(two_layers, x, 32)]
    for width in (64, 128, 256):
        skips.append(lib.block(two_layers, skips[-1], width, 2))
    x = skips.pop()
    for width in (128, 64, 32):
        x = lib.block(upward, x, skips.pop(), width)
    return lib.conv(x, 1, 1)


def diffusion(lib: Any, x: Any, blocks: int) -> Any:
    """The residual blocks of a diffusion model's U-Net."""

    def residual(lib: Any, x: Any) -> Any:
        y = x
        for _ in range(2):
            y = lib.conv(lib.silu(lib.group_norm(y, 32)), x.shape[-1], 3)
        return x + y

    for _ in range(blocks):
        x = lib.block(residual, x)
    return x


def discriminator(lib: Any, x: Any) -> Any:
    x = lib.relu(lib.conv(x, 64, 4, 2))
    for width in (128, 256):
        x = lib.relu(lib.conv_norm(x, width, 4, 2))
    return lib.conv(lib.pool(x), 1, 1)


def gan(lib: Any, noise: Any) -> Any:
    """A DCGAN's generator, from 4x4 noise to 32x32 images, and its discriminator."""
    x = lib.relu(lib.conv_norm(noise, 256, 1))
    for width in (128, 64):
        x = lib.relu(lib.norm(lib.up(x, width, 4)))
    return discriminator(lib, lib.up(x, 3, 4))


def stack(lib: Any, x: Any, width: int) -> Any:
    for _ in range(3):
        x = lib.relu(lib.conv_norm(x, width, 3))
    return x


def bottlenecks(lib: Any, x: Any, width: int) -> Any:
    return bottleneck(lib, bottleneck(lib, x, width), width)


def up_and_down(lib: Any, x: Any) -> Any:
    for width in (128, 64):
        x = lib.relu(lib.norm(lib.up(x, width, 4)))
    for width in (128, 256):
        x = lib.relu(lib.conv_norm(x, width, 4, 2))
    return x


# Each with its channels-last input shape. At a CPU's sizes.
NETWORKS = {
    "GAN": (gan, (64, 4, 4, 32)),
    "U-Net": (unet, (8, 64, 64, 3)),
    "ResNet": (resnet, (32, 32, 32, 3)),
    "MobileNet": (mobilenet, (16, 96, 96, 3)),
}
# At an accelerator's sizes.
BLOCKS = {
    "3x3 stack, early": (functools.partial(stack, width=64), (64, 56, 56, 64)),
    "3x3 stack, late": (functools.partial(stack, width=256), (128, 14, 14, 256)),
    "bottlenecks, early": (functools.partial(bottlenecks, width=64), (128, 56, 56, 256)),
    "bottlenecks, middle": (functools.partial(bottlenecks, width=128), (128, 28, 28, 512)),
    "bottlenecks, late": (functools.partial(bottlenecks, width=256), (128, 14, 14, 1024)),
    "GAN, up and down": (up_and_down, (256, 8, 8, 256)),
}
LARGE_NETWORKS = {
    "ResNet-50": (resnet50, (128, 224, 224, 3)),
    "MobileNetV2": (functools.partial(mobilenet, classes=1000), (128, 224, 224, 3)),
}
# Those whose memory is compared.
DEEP_NETWORKS = LARGE_NETWORKS | {
    "U-Net": (unet, (16, 512, 512, 3)),
    "3-D U-Net": (functools.partial(unet, instance_norm=True), (2, 128, 128, 128, 4)),
    "Four diffusion blocks": (functools.partial(diffusion, blocks=4), (32, 64, 64, 320)),
    "One diffusion block": (functools.partial(diffusion, blocks=1), (32, 64, 64, 320)),
}
