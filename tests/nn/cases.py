"""Calls of `nn` functions, each with the same call in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dlplugins import nn
from tests.references.inputs import Numbers


class Case(NamedTuple):
    name: str
    ours: Callable
    theirs: Callable
    """Takes `torch` first."""
    arrays: list


FAMILIES = {}
numbers = Numbers()


def case(family, label, ours, theirs, *operands):
    """An operand is an array, or the shape of some normal numbers."""
    arrays = [numbers.normal(x) if isinstance(x, tuple) else np.asarray(x) for x in operands]
    FAMILIES.setdefault(family, []).append(Case(f"{family} {label}", ours, theirs, arrays))


def alike(name, *operands, family=None, **options):
    """For a function whose call is spelled as in `torch.nn.functional`."""

    def theirs(torch, *tensors):
        given = {
            "dim" if key == "axis" else key: torch.tensor(x) if isinstance(x, np.ndarray) else x
            for key, x in options.items()
        }
        return getattr(torch.nn.functional, name)(*tensors, **given)

    def ours(*layers):
        return getattr(nn, name)(*layers, **options)

    shown = {key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in options.items()}
    case(family or name, f"{name} {shown}", ours, theirs, *operands)


def shares(*shape):
    amounts = 0.05 + numbers.uniform(shape)  # Finite differences must not step below 0.
    return amounts / amounts.sum(-1, keepdims=True)


WIDE = np.array([-40, -5, -1, -0.1, 0.3, 2, 7, 40.0])
for name in ("relu", "sigmoid", "tanh", "softplus", "leaky_relu", "elu", "gelu", "silu", "mish"):
    alike(name, WIDE, family="activations")
alike("leaky_relu", WIDE, negative_slope=0.3, family="activations")
alike("elu", WIDE, alpha=0.5, family="activations")
alike("gelu", WIDE, approximate="tanh", family="activations")
alike("softplus", WIDE, beta=3.0, family="activations")
alike("softmax", (3, 4), axis=0, family="activations")
alike("log_softmax", (3, 4), axis=1, family="activations")
case("activations", "erf", nn.erf, lambda torch, x: x.erf(), WIDE)
case("activations", "logsumexp", nn.logsumexp, lambda torch, x: x.logsumexp((0, 1)), (3, 4))

for options in ({}, {"stride": 2, "padding": 3}, {"padding": "same", "dilation": 2}):
    alike("conv1d", (2, 3, 7), (4, 3, 2), (4,), **options)
alike("conv1d", (4, 7), (6, 2, 3), groups=2)
alike("conv2d", (2, 2, 5, 4), (3, 2, 3, 3), (3,), padding="same")
alike("conv2d", (2, 4, 6, 5), (4, 1, 2, 3), stride=(2, 3), padding=(0, 2), dilation=2, groups=4)
alike("conv_transpose2d", (2, 3, 4), (2, 3, 2, 3), (3,))
alike("conv_transpose2d", (2, 2, 3, 2), (2, 3, 3, 3), stride=2, padding=1, output_padding=1)
alike("conv_transpose2d", (1, 2, 4, 4), (2, 1, 1, 2), stride=(3, 2), padding=2)
alike("conv_transpose2d", (1, 4, 3, 2), (4, 3, 2, 2), (6,), stride=(1, 3), groups=2, dilation=2)

for ceil_mode in (False, True):
    for size, stride, padding in ((2, None, 0), (3, 2, 1), (2, 2, 1), ((3, 2), (2, 3), (1, 0))):
        options = {"kernel_size": size, "stride": stride, "padding": padding}
        alike("max_pool2d", (1, 2, 6, 5), ceil_mode=ceil_mode, **options)
        alike("avg_pool2d", (1, 2, 6, 5), ceil_mode=ceil_mode, **options)
    options = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": ceil_mode}
    alike("avg_pool2d", (2, 6, 5), count_include_pad=False, **options)
    alike("avg_pool1d", (2, 2, 8), count_include_pad=ceil_mode, family="pool1d", **options)
    alike("max_pool1d", (2, 8), dilation=2, family="pool1d", **options)
alike("max_pool1d", (1, 2, 2), kernel_size=3, stride=2, ceil_mode=True, family="pool1d")
case("pool1d", "global", nn.global_avg_pool, lambda torch, x: x.mean((2, 3)), (2, 3, 4, 2))

for options in ({"scale_factor": 2}, {"size": (7, 2)}, {"scale_factor": (1.5, 0.7)}):
    alike("interpolate", (1, 2, 3, 5), **options)
    for corners in (False, True):
        alike("interpolate", (1, 2, 3, 5), mode="bilinear", align_corners=corners, **options)
alike("interpolate", (1, 2, 4), size=1, mode="linear", align_corners=True)

LABELS, GAINS = np.array([0, 3, 1, 1, 2]), np.array([0.5, 2, 1, 3])
for options in ({}, {"reduction": "sum"}, {"reduction": "none"}):
    for name in ("mse_loss", "l1_loss", "huber_loss"):
        alike(name, (3, 4), (3, 4), family="regression", **options)
    alike("binary_cross_entropy", shares(3, 4), shares(3, 4), family="binary", **options)
    alike("kl_div", (3, 4), shares(3, 4), **(options or {"reduction": "batchmean"}))
    alike("nll_loss", (5, 4), LABELS, weight=GAINS, ignore_index=1, **options)
    alike("cross_entropy", (5, 4), shares(5, 4), weight=GAINS, label_smoothing=0.2, **options)
    options = {"weight": GAINS, "ignore_index": 1, "label_smoothing": 0.2, **options}
    alike("cross_entropy", (5, 4), LABELS, **options)
for options in ({}, {"weight": GAINS}, {"label_smoothing": 0.1}):
    alike("cross_entropy", (5, 4), [0, -100, 1, 3, 2], **options)
alike("cross_entropy", (4,), 2)
alike("nll_loss", (5, 4), LABELS)
alike("huber_loss", (3, 4), (3, 4), delta=0.4, family="regression")
alike("cosine_similarity", (3, 4), (3, 4), family="regression")
alike("cosine_similarity", (3, 1, 4), (2, 4), axis=-1, family="regression")
alike("kl_div", (3, 4), (3, 4), log_target=True, reduction="sum")
alike("binary_cross_entropy", shares(3, 4), shares(3, 4), weight=GAINS, family="binary")
for options in ({}, {"weight": GAINS, "reduction": "sum"}, {"pos_weight": GAINS}):
    alike("binary_cross_entropy_with_logits", (3, 4), shares(3, 4), family="binary", **options)

for options in ({}, {"reduction": "none", "blank": 3}):
    case(
        "ctc_loss",
        options,
        lambda x, *rest, o=options: nn.ctc_loss(nn.log_softmax(x), *rest, zero_infinity=True, **o),
        lambda torch, x, *rest, o=options: torch.nn.functional.ctc_loss(
            x.log_softmax(-1).transpose(0, 1), *rest, zero_infinity=True, **o
        ),
        (4, 6, 4),
        [[1, 1, 2], [2, 1, 1], [1, 1, 1], [2, 2, 2]],  # The last cannot fit in its frames.
        [6, 4, 3, 4],
        [3, 2, 0, 3],
    )

for shape in ((4,), (3, 4)):
    case(
        "norms",
        f"layer {shape}",
        nn.layer_norm,
        lambda torch, x, gain, bias: torch.layer_norm(x, gain.shape, gain, bias),
        *((2, 3, 4), shape, shape),
    )
case("norms", "rms", nn.rms_norm, lambda torch, x, g: torch.rms_norm(x, g.shape, g), (3, 4), (4,))
case(
    "norms",
    "group",
    lambda x, *affine: nn.group_norm(x, 2, *affine, eps=0.1),
    lambda torch, x, *affine: torch.group_norm(x, 2, *affine, eps=0.1),
    *((2, 4, 3), (4,), (4,)),
)
for mode in (False, True):
    case(
        "norms",
        f"batch {mode}",
        lambda x, *affine, mode=mode: nn.batch_norm(x, GAINS - 1, GAINS, *affine, mode, momentum=0),
        lambda torch, x, *affine, mode=mode: torch.nn.functional.batch_norm(
            x, torch.tensor(GAINS - 1), torch.tensor(GAINS), *affine, mode
        ),
        *((2, 4, 3), (4,), (4,)),
    )


def attended(torch, *tensors, **options):
    return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)


QKV = (2, 3, 4), (2, 5, 4), (2, 5, 2)
MASK = np.array([[[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]]], bool)
case("attention", "plain", nn.attention, attended, *QKV)
case("attention", "with a fully masked row", nn.attention, attended, *QKV, MASK)
case("attention", "with an added mask", nn.attention, attended, *QKV, (2, 1, 5))
case(
    "attention",
    "causal, aligned to the last key",
    lambda *qkv: nn.attention(*qkv, MASK, causal=True, scale=0.3),
    lambda torch, *qkv: attended(torch, *qkv, torch.tensor(MASK).tril(2), scale=0.3),
    *QKV,
)

# A family is one program, so those below are few and large.
for name in ("hardtanh", "relu6", "hardsigmoid", "hardswish", "hardshrink", "softshrink"):
    alike(name, WIDE + 0.05, family="more activations")
for name in ("selu", "softsign", "logsigmoid", "tanhshrink"):
    alike(name, WIDE, family="more activations")
alike("celu", WIDE, alpha=0.5, family="more activations")
alike("threshold", WIDE, threshold=1, value=-2, family="more activations")
alike("softmin", (3, 2), axis=0, family="more activations")
alike("glu", (4, 3), axis=0, family="more activations")
alike("prelu", (2, 3, 2), (3,), family="more activations")
alike("linear", (2, 1, 3), (2, 3), (2,), family="more activations")
alike("normalize", (2, 3), family="more activations")
alike("normalize", (2, 2, 2), p=1, axis=(0, 2), family="more activations")
alike("instance_norm", (2, 2, 3), eps=0.1, family="more activations")
alike("dropout2d", (1, 2, 1, 2), training=False, family="more activations")

for mode in ("reflect", "replicate", "circular"):
    alike("pad", (1, 3, 4), pad=(2, -1, 1, 2), mode=mode, family="rearranging")
alike("pad", (2, 3), pad=(-1, 2), value=7, family="rearranging")
alike("pixel_shuffle", (8, 1, 2), upscale_factor=2, family="rearranging")
alike("pixel_unshuffle", (1, 2, 2, 4), downscale_factor=2, family="rearranging")
options = {"kernel_size": 2, "dilation": (2, 1), "padding": (1, 0), "stride": (1, 2)}
alike("unfold", (1, 2, 3, 4), family="rearranging", **options)
case(
    "rearranging",
    "topk",
    lambda x: nn.topk(x, 2, 0, largest=False).values,
    lambda torch, x: x.topk(2, 0, largest=False).values,
    (4, 2),
)

alike("conv3d", (1, 2, 3, 2, 3), (2, 1, 2, 2, 1), stride=(1, 1, 2), groups=2, family="volumes")
alike("conv_transpose1d", (2, 3), (2, 1, 3), stride=2, output_padding=1, family="volumes")
for kind in ("avg", "max"):
    alike(f"{kind}_pool3d", (1, 3, 2, 4), kernel_size=2, ceil_mode=True, family="volumes")
    alike(f"adaptive_{kind}_pool1d", (1, 3), output_size=7, family="adaptive")
    alike(f"adaptive_{kind}_pool2d", (1, 2, 5, 2), output_size=(3, None), family="adaptive")
    alike(f"adaptive_{kind}_pool3d", (1, 2, 4, 3), output_size=(1, 2, 2), family="adaptive")
alike("interpolate", (1, 1, 5, 3), scale_factor=0.7, mode="area", family="adaptive")

options = {"mode": "bicubic", "family": "sampling"}
alike("interpolate", (1, 1, 3, 4), scale_factor=(1.5, 0.7), **options)
alike("interpolate", (1, 1, 3, 2), size=(2, 4), align_corners=True, **options)
options = {"align_corners": False, "family": "sampling"}
alike("grid_sample", (2, 2, 2, 3), (2, 1, 3, 2), **options)
alike(
    "grid_sample", (1, 1, 3, 4), (1, 2, 2, 2), mode="bicubic", padding_mode="reflection", **options
)
options = {"mode": "nearest", "padding_mode": "border", "align_corners": True, "family": "sampling"}
alike("grid_sample", (1, 1, 2, 3, 2), (1, 1, 2, 2, 3), **options)

OFFSETS = np.array([0, 2, 2, 5])
alike("embedding_bag", LABELS, (4, 2), OFFSETS, padding_idx=1)
alike("embedding_bag", LABELS, (4, 2), OFFSETS, mode="max", include_last_offset=True)
alike("embedding_bag", [[1, 1], [3, 1], [0, 2]], (4, 2), mode="max", padding_idx=1)
alike("embedding_bag", [[1, 3], [3, 3]], (4, 2), mode="sum", per_sample_weights=shares(2, 2))

SIGNS = np.array([1, -1, -1, 1])
alike("smooth_l1_loss", (4,), (4,), beta=0.8, family="margins")
alike("margin_ranking_loss", (4,), (4,), SIGNS, margin=0.5, reduction="none", family="margins")
alike("hinge_embedding_loss", (4,), SIGNS, reduction="sum", family="margins")
alike("soft_margin_loss", (4,), SIGNS, family="margins")
alike("cosine_embedding_loss", (4, 2), (4, 2), SIGNS, margin=-0.5, family="margins")
alike("triplet_margin_loss", (3, 2), (3, 2), (3, 2), swap=True, family="margins")
alike("multi_margin_loss", (5, 4), LABELS, p=2, weight=GAINS, family="margins")
alike("poisson_nll_loss", (4,), GAINS + 0.2, full=True, family="margins")
alike("poisson_nll_loss", shares(4), GAINS, log_input=False, family="margins")
alike("gaussian_nll_loss", (4, 2), (4, 2), GAINS, full=True, family="margins")
