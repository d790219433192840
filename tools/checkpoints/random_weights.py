"""Weights for tiny checkpoints."""

import torch


def randomise(model: torch.nn.Module) -> None:
    """Stock initialisation leaves routers at zero and hides whole branches, so that any port would match."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(model.state_dict().items()):
        if tensor.ndim == 1:
            gain = name.endswith(("weight", "scale", "gamma", "cluster_usage", "initialized"))
            mean = float(gain)
            deviation = 0.2 if gain or name.endswith(("alpha", "beta")) else 0.02
        elif any(word in name for word in ("embed_tokens", "embedding", "embed_sum")):
            mean = 0.0
            deviation = 1.0
        else:
            inputs = tensor.shape[-1] if ".experts." in name else tensor[0].numel()
            mean = 0.0
            deviation = (0.6 if name.startswith(("code2wav.decoder", "decoder.decoder")) else 1.0) * inputs**-0.5
        tensor.data.normal_(mean, deviation, generator=generator)
