"""Automatic step size and batch size from a fit of the gradient noise. PyTorch users start at estune.torch.wrap."""

from estune._pipe import Pipe, PipeError

__all__ = ["Pipe", "PipeError"]
