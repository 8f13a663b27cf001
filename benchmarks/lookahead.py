"""How many tokens a lookahead call gives in chat answers, for docs/measurements.md.

python benchmarks/lookahead.py [WINDOW,NGRAM,GUESSES ...]

qexport's shape is 4,3,4, a call of 16 tokens. In QNN's simulation of SA8255 that takes 1.16 times a plain step of
SmolLM2-135M, and no longer than a plain step of layers as wide as Llama 3.2 1B's. A call of 32 tokens takes 1.5 times
as long as one of 16.
"""

import itertools
import sys
from types import SimpleNamespace

from qexport.checkpoints.loading import load_model
from qexport.checkpoints.source import locate
from qexport.htp.call_shapes import Lookahead, Method
from qexport.inference.lookahead import continue_with_lookahead
from qexport.inference.session import RunnerSession
from qexport.models.sections import Decoder
from qexport.quantized.encodings import Encoding
from qexport.runners.records import DECODE, PREFILL
from qexport.tokenizer.tokenizer import Tokenizer

SHAPES = ["4,3,4", "5,3,3", "8,2,8", "8,3,8", "5,5,3"]
ANSWER_TOKENS, CONTEXT = 128, 256
PROMPTS = [  # model-written
    "How do I keep a basil plant alive indoors?",
    "Write a short email asking my landlord to fix the heating.",
    "Write a Python function that checks whether a number is prime.",
    "Explain the difference between weather and climate.",
    "Plan a day in Lisbon for a family with two children.",
]


def tokens_per_call(call, model, tokenizer, shape):
    """Over all greedy answers, and in the answers with the fewest and the most."""
    calls, counts = [], []

    def counted(method, wires):
        calls.append(method.name)
        return call(method, wires)

    methods = [Method(DECODE, shape.tokens, CONTEXT), Method(PREFILL, 64, CONTEXT)]
    for prompt in map(tokenizer.prompt, PROMPTS):
        calls.clear()
        session = RunnerSession(counted, model, methods, shape)
        text = [*prompt, int(session.feed(prompt)[-1].argmax())]
        tokens = continue_with_lookahead(session, shape, text, lambda logits: int(logits.argmax()))
        for token in itertools.islice(tokens, ANSWER_TOKENS):
            if token in tokenizer.stop_tokens():
                break
        counts.append((session.cached - len(prompt), calls.count(DECODE)))
    rates = [tokens / calls for tokens, calls in counts]
    return sum(tokens for tokens, _ in counts) / sum(calls for _, calls in counts), min(rates), max(rates)


def main():
    source, _ = locate("smollm2_135m")
    decoder = Decoder(load_model(source), CONTEXT)
    model = SimpleNamespace(wiring=decoder.wiring, mask=Encoding.spanning(-1e9, 0))
    sections = {name: decoder.section(name) for name in decoder.section_names}

    def in_float(method, wires):
        for name, section in model.wiring.sections.items():
            results = sections[name](*(wires[wire].nan_to_num(neginf=0) for wire in section.inputs))
            wires |= zip(section.outputs, results, strict=True)
        return wires

    for text in sys.argv[1:] or SHAPES:
        shape = Lookahead(**dict(zip(Lookahead.model_fields, text.split(","), strict=True)))
        rates = tokens_per_call(in_float, model, Tokenizer(source.folder()), shape)
        print("{}: {} tokens in, {:.2f} out ({:.2f} to {:.2f})".format(text, shape.tokens, *rates), flush=True)


if __name__ == "__main__":
    main()
