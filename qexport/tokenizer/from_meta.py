"""The bare `tokenizer.model` of a checkpoint in Meta's format: SentencePiece up to Llama 2, and tiktoken since."""

import base64
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges

from qexport.checkpoints.meta import Params, is_tiktoken
from qexport.tokenizer.tokenizer import Tokenizer, loading_errors

SAMPLE = "Once upon a time,   in 1842, the quiet river carried ﬁne Größe and 你好.\n\nThe end"
# Llama 3's special tokens follow the file's ranks. Their names are in Meta's code, not in the file.
SPECIAL_COUNT = 256
BEGIN, END, END_OF_TURN, END_OF_MESSAGE = "<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"
LLAMA_3 = {0: BEGIN, 1: END, 6: "<|start_header_id|>", 7: "<|end_header_id|>", 9: END_OF_TURN}
LLAMA_3_1 = LLAMA_3 | {4: "<|finetune_right_pad_id|>", 8: END_OF_MESSAGE, 10: "<|python_tag|>"}
LLAMA_3_CHAT = (
    "{{ bos_token }}{% for turn in messages %}"
    "{{ '<|start_header_id|>' + turn.role + '<|end_header_id|>\\n\\n' + turn.content | trim + '<|eot_id|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: str) -> dict[bytes, int]:
        """Tiktoken's own reader keeps a copy under the file's path, and would return it after the file has changed."""
        words = Path(path).read_bytes().split()
        return {base64.b64decode(token): int(rank) for token, rank in zip(words[::2], words[1::2], strict=True)}


def meta_tokenizer(file: Path, params: Params) -> Tokenizer:
    with loading_errors(file.parent):
        if not is_tiktoken(file):
            return Tokenizer(file.parent, _llama_2(file))
        inner = _llama_3(file, params)
    stops = [END, END_OF_TURN, END_OF_MESSAGE] if params.instruct else []
    return Tokenizer(file.parent, inner, [token for name, token in inner.get_added_vocab().items() if name in stops])


def _llama_2(file: Path) -> Any:
    """Transformers 5.27 would rank the merges by id and not by score, which splits Llama 2's runs of spaces wrongly."""
    original = SentencePieceProcessor(str(file))
    ids = {original.id_to_piece(index): index for index in range(original.vocab_size())}
    scores = {piece: original.get_score(index) for piece, index in ids.items()}
    inner = LlamaTokenizer(
        vocab=ids,
        merges=generate_merges(ids, scores),
        unk_token=original.id_to_piece(original.unk_id()),
        bos_token=original.id_to_piece(original.bos_id()),
        eos_token=original.id_to_piece(original.eos_id()),
    )
    inner.add_bos_token = True
    if inner.encode(SAMPLE) != original.encode(SAMPLE, add_bos=True):
        raise ValueError("it does not split text as Llama's byte-pair models do, so a tokenizer.json is needed.")
    return inner


def _llama_3(file: Path, params: Params) -> Any:
    named = LLAMA_3_1 if params.use_scaled_rope else LLAMA_3
    reserved = (f"<|reserved_special_token_{index}|>" for index in range(SPECIAL_COUNT))
    specials = [named.get(place) or next(reserved) for place in range(SPECIAL_COUNT)]
    inner = PreTrainedTokenizerFast(
        tokenizer_object=_Converter(str(file), extra_special_tokens=specials).converted(),
        bos_token=BEGIN,
        eos_token=END_OF_TURN if params.instruct else END,
        chat_template=LLAMA_3_CHAT if params.instruct and not file.with_name("chat_template.jinja").exists() else None,
    )
    inner.add_bos_token = True
    return inner
