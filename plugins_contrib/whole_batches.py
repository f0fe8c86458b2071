"""For optimizers that look at more of a batch than its gradient."""

from dlplugins import GradientAccumulation, UnsupportedError


def refuse_accumulation(hp: object, plugin: type, reason: str) -> None:
    """A window keeps only the sum of its batches' gradients."""
    if isinstance(hp, GradientAccumulation) and hp.accumulation_steps > 1:
        raise UnsupportedError(
            f"{plugin.__name__} {reason}, so under GradientAccumulation a window would not equal "
            "a large batch. Set `accumulation_steps=1`, or use another optimizer."
        )
