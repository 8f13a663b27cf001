"""How far a state drifts over a context, on a tiny Qwen3.5 that is trained here, since random weights forget at once.

python benchmarks/linear_attention.py TRAINING.txt EVALUATION.txt WORK_DIR

It prints how long the heads remember, and the `16a8w` simulation's KL in each quarter of the context.
"""

import sys
from pathlib import Path

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import qexport
from qexport.inference.session import FloatSession, simulated_session
from qexport.quantized.model import QuantizedModel

CONTEXT, STEPS, BATCH, WINDOWS, VOCABULARY = 1024, 600, 2, 8, 512
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "eos_token_id": 0,
}


def train_tokenizer(text):
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator([text], VOCABULARY, special_tokens=["<|endoftext|>"], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=model._tokenizer, eos_token="<|endoftext|>")


def train(text, folder):
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # decays give many, and they are slow
    tokenizer = train_tokenizer(text)
    tokens = torch.tensor(tokenizer.encode(text))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SHAPE), dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # heads that start by remembering from 10 tokens to 10,000
            weight.data = torch.logspace(-1, -4, len(weight)).log()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH,))
        batch = torch.stack([tokens[start : start + CONTEXT] for start in starts])
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 99:
            print(f"step {step + 1}: loss {loss:.2f}", flush=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def measure(checkpoint, bundle, text):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokens = PreTrainedTokenizerFast.from_pretrained(checkpoint).encode(text)
    sessions = FloatSession(model, CONTEXT), simulated_session(QuantizedModel(bundle / "quantized.safetensors"))
    divergences, losses = [], []
    for start in range(0, WINDOWS * CONTEXT, CONTEXT):
        for session in sessions:
            session.reset()
        exact, rounded = (session.feed(tokens[start : start + CONTEXT]).log_softmax(-1) for session in sessions)
        divergences.append((exact.exp() * (exact - rounded)).sum(-1))
        losses += [cache.past(CONTEXT)[0].mean((1, 2)) for cache in sessions[1].caches if cache.state.kind == "losses"]
    memories = 1 / torch.stack(losses).view(WINDOWS, -1).mean(0)
    print("Tokens that each head remembers:", *(f"{count:.0f}" for count in memories.sort().values))
    kl = torch.stack(divergences)
    print(f"KL {kl.mean():.5f}; by quarter:", *(f"{part.mean():.5f}" for part in kl.chunk(4, 1)))


if __name__ == "__main__":
    training, evaluation, work = map(Path, sys.argv[1:])
    if not (work / "checkpoint").exists():
        train(training.read_text(encoding="utf-8"), work / "checkpoint")
    for layout in ("qnn", "generic"):
        options = {"recipe": "16a8w", "calib": training, "layout": layout, "out": work / layout, "force": True}
        print(layout, qexport.export(work / "checkpoint", "SM8650", **options).manifest.verification.state)
    measure(work / "checkpoint", work / "generic", evaluation.read_text(encoding="utf-8"))
