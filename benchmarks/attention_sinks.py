"""What repeated evictions cost a quantized model, for docs/measurements.md.

qexport quantize smollm2_135m --soc SM8550 --context 256 --calib-tokens 2048 --eval-tokens 1024 --out FOLDER
python benchmarks/attention_sinks.py FOLDER

Both figures are the KL from the float model on the same 1,024 held-out tokens: in windows of the context, as usual,
and as one sequence that is read in prefill calls, where the float model evicts the same tokens. The model must have
Llama's RoPE.
"""

import sys
from pathlib import Path

import torch
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import rotate_half

import qexport
from qexport.bundle.manifest import QUANTIZED
from qexport.checkpoints.loading import load_model
from qexport.data.builtin_corpus import corpus_for
from qexport.inference.eviction import simulated_evicting_session
from qexport.inference.session import simulated_session
from qexport.quantized.model import QuantizedModel
from qexport.tokenizer.tokenizer import Tokenizer

TOKENS = 1024


def float_with_sinks(model, tokens, plan):
    """The logits of each prefill call, from transformers' own cache."""
    cache, (sinks, batch), rows = DynamicCache(), dict(plan.sinks).values(), []
    angles = (-batch * model.base_model.rotary_emb.inv_freq).repeat(2)
    for call in torch.tensor([tokens]).split(plan.prefill, 1):
        if cache.get_seq_length() + 2 * plan.prefill > plan.context:
            for layer in cache.layers:
                moved = layer.keys[:, :, sinks + batch :]
                moved = moved * angles.cos() + rotate_half(moved) * angles.sin()
                layer.keys = torch.cat([layer.keys[:, :, :sinks], moved], 2)
                layer.values = torch.cat([layer.values[:, :, :sinks], layer.values[:, :, sinks + batch :]], 2)
        rows.append(model(call, cache=cache, use_cache=True).logits[0])
    return torch.cat(rows)


def kl(exact, rounded):
    return torch.kl_div(rounded.log_softmax(-1), exact.log_softmax(-1), log_target=True).sum(-1)


@torch.no_grad()
def main(folder):
    manifest = qexport.Quantized.open(folder).manifest
    plan = qexport.plan_compile(folder, manifest.settings.soc, attention_sinks=True)
    model, quantized = load_model(manifest.model), QuantizedModel(folder / QUANTIZED)
    tokens = corpus_for(Tokenizer(folder), 0, plan.context, "").held_out[:TOKENS]
    session, windows = simulated_session(quantized), []
    for window in torch.tensor(tokens).split(plan.context):
        session.reset()
        windows.append(kl(model(window[None]).logits[0], session.feed(window.tolist())))
    exact, rounded = float_with_sinks(model, tokens, plan), simulated_evicting_session(quantized, plan).feed(tokens)
    usual, evicting = torch.cat(windows).mean(), kl(exact, rounded).mean()
    print(
        f"{len(tokens)} tokens, context {plan.context}, prefill {plan.prefill}, {plan.kv_bits}-bit cache, {plan.sinks}"
    )
    print(f"KL {usual:.4f} as usual, and {evicting:.4f} with sinks: {evicting / usual:.2f} times")
    perplexities = [
        torch.nn.functional.cross_entropy(rows[:-1], torch.tensor(tokens[1:])).exp() for rows in (exact, rounded)
    ]
    print("Perplexity with sinks: {:.2f} in float, {:.2f} quantized".format(*perplexities))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
