"""What 16-bit activations do to Qwen3.5's gated delta rule, which qexport does not export.

python benchmarks/linear_attention.py

The inputs are random. Each head forgets at another rate, and transformers' float recurrence is the reference.
With an encoding for each head, a head's output after 4,096 tokens is 0.1% to 0.7% from float. Sharing an encoding with
a head that is 30 times as large gives 2% to 20%. This covers neither real weights nor QNN's compiler.
"""

import torch
from torch.nn.functional import normalize, silu
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from qexport.quantized.encodings import Encoding

TOKENS, SIZE, LAST_TOKENS, MARGIN = 4096, 128, 256, 1.5
DECAYS = torch.tensor([0.5, 0.9, 0.99, 0.999, 0.9999])


def recurrence(queries, keys, values, decays, strengths, rounded):
    """`rounded` is applied wherever the HTP would write a tensor."""
    state, outputs = torch.zeros(len(DECAYS), SIZE, SIZE), []
    for query, key, value, decay, strength in zip(queries, keys, values, decays, strengths, strict=True):
        query, key = rounded("query", query[:, None]), rounded("key", key[:, None])
        state = rounded("state", state * rounded("decay", decay[:, None, None]))
        missing = rounded("missing", rounded("value", value[:, None]) - rounded("recalled", key @ state))
        change = rounded("change", missing * rounded("strength", strength[:, None, None]))
        state = rounded("state", state + rounded("update", key.mT @ change))
        outputs.append(rounded("output", query @ state)[:, 0])
    return torch.stack(outputs)


def errors(largest_strength, input_range_ratio):
    """Of each head, over the last tokens. The first head's values are `input_range_ratio` times the others'."""
    torch.manual_seed(0)
    queries, keys, values = silu(torch.randn(3, TOKENS, len(DECAYS), SIZE))
    values[:, 0] *= input_range_ratio
    queries, keys = normalize(queries, dim=-1), normalize(keys, dim=-1)
    logarithms = DECAYS.log() * 2 * torch.rand(TOKENS, len(DECAYS))
    strengths = largest_strength * torch.rand(TOKENS, len(DECAYS))
    inputs, peaks = (queries / SIZE**0.5, keys, values, logarithms.exp(), strengths), {}

    def observed(name, tensor):
        peaks[name] = max(peaks.get(name, 0), float(tensor.abs().max()))
        return tensor

    recurrence(*inputs, observed)
    actual = recurrence(*inputs, lambda name, tensor: Encoding.symmetric(MARGIN * peaks[name], 16).snap(tensor))
    (expected,), _ = torch_recurrent_gated_delta_rule(
        *(x[None] for x in (queries, keys, values, logarithms, strengths))
    )
    return (actual - expected)[-LAST_TOKENS:].norm(dim=(0, 2)) / expected[-LAST_TOKENS:].norm(dim=(0, 2))


if __name__ == "__main__":
    print("Decays:", *(f"{decay:.4g}" for decay in DECAYS))
    for strength, input_range_ratio in ((1, 1), (0.05, 1), (1, 30), (0.05, 30)):
        print(
            f"writes up to {strength}, one head {input_range_ratio} times as large:",
            *map("{:.2%}".format, errors(strength, input_range_ratio)),
        )
