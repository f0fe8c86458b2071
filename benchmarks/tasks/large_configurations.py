"""Seeded random training configurations at the sizes that people train."""

from collections.abc import Callable
from random import Random

from benchmarks.harness.trial import Pace
from benchmarks.tasks.configurations import ACTIVATIONS, Configuration, Sketch, draw_size
from benchmarks.tasks.jobs import MOBILENET_STAGES, Vision
from benchmarks.tasks.layers import (
    Activation,
    ClassesLast,
    Concatenated,
    Convolution,
    GlobalPool,
    Norm,
    Residual,
    Upsampling,
)

OPTIMIZERS = ("AdamW", "AdamW", "Adam", "Momentum")
LEAST_SECONDS, MOST_SECONDS = 0.12, 0.6
PACE = Pace(turn=0.4)
RELU = Activation("relu")


def usual_size(sketch: Sketch, least: int, most: int, multiple: int) -> int:
    """As often a round number, which people prefer, as an awkward one."""
    size = sketch.size(least, most)
    return min(size + -size % multiple, most) if sketch.chance(0.5) else size


def language_model(sketch: Sketch, length: int, heads: int, tokens: int, most_blocks: int) -> str:
    width, blocks = heads * sketch.random.choice((32, 48, 64, 64)), sketch.size(2, most_blocks)
    sketch.start(length)
    sketch.look_up(tokens, width)
    sketch.transformer_blocks(blocks, heads)
    sketch.dense(tokens)
    return f"{blocks} causal blocks of width {width} and {heads} heads, {tokens:,} tokens"


def long_transformer(sketch: Sketch) -> str:
    length = usual_size(sketch, 700, 2048, 1024)
    return language_model(sketch, length, sketch.size(2, 8), sketch.size(60, 2000), 6)


def wide_transformer(sketch: Sketch) -> str:
    length, heads = usual_size(sketch, 64, 512, 64), sketch.random.choice((8, 10, 12, 12))
    return language_model(sketch, length, heads, sketch.size(200, 5000), 8)


def large_vocabulary(sketch: Sketch) -> str:
    length, tokens = usual_size(sketch, 32, 512, 32), sketch.size(16_000, 65_000)
    return language_model(sketch, length, sketch.size(2, 12), tokens, 4)


def start_images(sketch: Sketch, multiple: int = 1) -> None:
    side = usual_size(sketch, 64, 224, 32) // multiple * multiple
    sketch.start(3, side, side)


def normalised(sketch: Sketch, outputs: int, size: int, stride: int = 1, groups: int = 1) -> None:
    sketch.convolve(Convolution(sketch.shape[0], outputs, size, stride, groups, bias=False))
    sketch.add(Norm("batch", outputs, on_images=True))


def rectified(sketch: Sketch, outputs: int, size: int, stride: int = 1, groups: int = 1) -> None:
    normalised(sketch, outputs, size, stride, groups)
    sketch.add(RELU)


def classify_images(sketch: Sketch) -> str:
    sketch.add(GlobalPool(), sketch.shape[:1])
    sketch.dense(classes := sketch.size(10, 1000))
    return f"{classes} classes"


def resnet_block(sketch: Sketch, width: int, stride: int, bottleneck: bool) -> None:
    start, shape_before = len(sketch.layers), sketch.shape
    if bottleneck:
        rectified(sketch, width, 1)
        rectified(sketch, width, 3, stride)
        normalised(sketch, 4 * width, 1)
    else:
        rectified(sketch, width, 3, stride)
        normalised(sketch, width, 3)
    branch = sketch.take_from(start)
    if sketch.shape != shape_before:
        outputs, sketch.shape = sketch.shape[0], shape_before
        normalised(sketch, outputs, 1, stride)
    sketch.add(Residual(branch, sketch.take_from(start)))
    sketch.add(RELU)


def resnet(sketch: Sketch) -> str:
    start_images(sketch)
    width, stem = usual_size(sketch, 32, 64, 16), sketch.random.choice((3, 7))
    stages, blocks, bottleneck = sketch.size(3, 4), sketch.size(1, 3), sketch.chance(0.35)
    rectified(sketch, width, stem, stride=2)
    sketch.pool("max")
    for stage in range(stages):
        for block in range(blocks):
            resnet_block(sketch, width << stage, 2 if stage and not block else 1, bottleneck)
    body = f"{stages} stages of {blocks} {'bottleneck' if bottleneck else 'basic'} blocks"
    return f"ResNet, {stem}x{stem} stem of {width}, {body}, {classify_images(sketch)}"


def depthwise(sketch: Sketch) -> str:
    start_images(sketch)
    width, expansion = usual_size(sketch, 16, 48, 16), sketch.random.choice((3, 4, 6, 6))
    stages, size = sketch.size(4, len(MOBILENET_STAGES)), sketch.random.choice((3, 3, 5))
    rectified(sketch, width, 3, stride=2)
    for stage, (share, count, stride) in enumerate(MOBILENET_STAGES[:stages]):
        for block in range(min(count, 2)):
            start, shape_before = len(sketch.layers), sketch.shape
            if stage:
                rectified(sketch, expansion * sketch.shape[0], 1)
            hidden = sketch.shape[0]
            rectified(sketch, hidden, size, 1 if block else stride, groups=hidden)
            normalised(sketch, round(share * width), 1)
            if sketch.shape == shape_before:
                sketch.skip_from(start)
    rectified(sketch, 4 * sketch.shape[0], 1)
    body = f"stem of {width}, {stages} stages, expansion {expansion}"
    return f"depthwise {size}x{size}, {body}, {classify_images(sketch)}"


def unet_level(sketch: Sketch, width: int, below: int) -> None:
    for _ in range(2):
        rectified(sketch, width, 3)
    if not below:
        return
    start, side = len(sketch.layers), sketch.shape[1]
    sketch.pool("max")
    unet_level(sketch, 2 * width, below - 1)
    sketch.add(Upsampling(2 * width, width), (width, side, side), 8 * width**2, side**2 // 4)
    sketch.add(Concatenated(sketch.take_from(start)), (2 * width, side, side))
    for _ in range(2):
        rectified(sketch, width, 3)


def unet(sketch: Sketch) -> str:
    width, poolings, classes = usual_size(sketch, 12, 64, 16), sketch.size(2, 4), sketch.size(2, 40)
    start_images(sketch, multiple=2**poolings)
    unet_level(sketch, width, poolings)
    sketch.convolve(Convolution(width, classes, 1, 1))
    sketch.add(ClassesLast(), (*sketch.shape[1:], classes))
    return f"U-Net of width {width}, {poolings} poolings, {classes} classes"


def wide_perceptron(sketch: Sketch) -> str:
    """Its layers are few enough to print, so it needs no summary."""
    sketch.start(usual_size(sketch, 256, 4096, 256))
    activation, has_norm = Activation(sketch.random.choice(ACTIVATIONS)), sketch.chance(0.5)
    for _ in range(sketch.size(2, 5)):
        sketch.dense(width := usual_size(sketch, 1024, 4096, 512))
        if has_norm:
            sketch.add(Norm("layer", width))
        sketch.add(activation)
    sketch.dense(sketch.size(10, 1000))
    return ""


def wide_lstm(sketch: Sketch) -> str:
    sketch.start(usual_size(sketch, 32, 256, 32))
    sketch.look_up(tokens := sketch.size(100, 10_000), usual_size(sketch, 128, 512, 64))
    hidden = usual_size(sketch, 256, 1024, 128)
    for _ in range(sketch.size(1, 3)):
        sketch.recurrence("LSTM", hidden)
    sketch.dense(tokens)
    return ""


# Taken in turn. With each are its least and most batch size, and how many times quicker than a
# sketch's estimate PyTorch is taken to be, as that estimate is made for small layers.
KINDS: tuple[tuple[Callable[[Sketch], str], tuple[int, int], float], ...] = (
    (long_transformer, (1, 4), 1.8),
    (resnet, (8, 64), 4),
    (wide_transformer, (1, 16), 1.6),
    (depthwise, (8, 64), 3),
    (large_vocabulary, (1, 16), 1.6),
    (unet, (2, 16), 4),
    (wide_perceptron, (128, 2048), 2.5),
    (wide_lstm, (16, 128), 2),
)


def draw_large_configuration(seed: int, number: int) -> Configuration:
    random = Random(f"large {seed} {number}")
    kind, batch_sizes, speed = KINDS[(number - 1) % len(KINDS)]
    while True:
        sketch = Sketch(random, batch_size=draw_size(random, *batch_sizes))
        summary = kind(sketch)
        if LEAST_SECONDS <= sketch.seconds / speed <= MOST_SECONDS:
            break
    on_images = len(sketch.input_shape) == 3
    return sketch.finish(
        name=f"large configuration {number}",
        summary=summary,
        optimizer=random.choice(OPTIMIZERS),
        dtype="float32",
        tolerance=Vision.tolerance if on_images else 1e-3,
        pace=PACE,
        # Rounding grows with each step of a deep network, and these also serve as the warm-up.
        checked_steps=2 if on_images else 3,
        warm_up_steps=0,
    )
