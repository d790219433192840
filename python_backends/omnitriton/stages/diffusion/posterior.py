"""What goes into a VAE's encoder, and a sample of what comes out."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omnitriton.ops.device import Device


def from_picture(picture: Image.Image, device: Device) -> Tensor:
    """[3, height, width] between -1 and 1."""
    return (torch.from_numpy(np.array(picture)).to(device.place).permute(2, 0, 1) / 127.5 - 1).to(device.dtype)


def sample_posterior(moments: Tensor, generator: torch.Generator) -> Tensor:
    """From the means and then the logarithms of the variances, in float32. `generator` is the host's."""
    mean, log_variance = moments.float().chunk(2)
    noise = torch.randn(mean.shape, generator=generator).to(mean.device)
    return mean + (log_variance.clamp(-30, 20) / 2).exp() * noise
