"""Text that the float model writes itself. Codes that are tuned on the same few windows would learn those by heart."""

from typing import Any

import torch
from torch import Tensor

# A step's cost grows with the text before it, and a long text drifts from its prompt. So passages are short.
PROMPT_TOKENS, PASSAGE_TOKENS = 32, 256


@torch.no_grad()
def write_windows(model: Any, examples: Tensor, count: int, seed: int) -> Tensor:
    """Windows like `examples`, on their device. Each passage goes on from a few tokens of one of them."""
    device, (known, length) = examples.device, examples.shape
    generator = torch.Generator(device).manual_seed(seed)
    passage = min(PASSAGE_TOKENS, length)
    prompt, shape = min(PROMPT_TOKENS, passage // 2), (count, -(-length // passage), 1)
    rows = torch.randint(known, shape, generator=generator, device=device)
    starts = torch.randint(length - prompt, shape, generator=generator, device=device)
    starts[::2, 0] = 0  # as on the device: with the chat template, or the token that begins a text
    parts, cache = [examples[rows, starts + torch.arange(prompt, device=device)].flatten(0, 1)], None
    for _ in range(passage - prompt):
        result = model(parts[-1], cache=cache, use_cache=True, logits_to_keep=1)
        parts.append(torch.multinomial(result.logits[:, -1].softmax(-1), 1, generator=generator))
        cache = result.cache
    return torch.cat(parts, 1).view(count, -1)[:, :length]
