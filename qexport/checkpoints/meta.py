"""Meta's format, which llama2.c shares: one file of weights, and a few numbers that leave much unsaid."""

import re
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt, ValidationError

from qexport.checkpoints.contents import ADAPTER_CONFIG, CONFIG, PARAMS, TOKENIZER_CONFIG, read_json
from qexport.checkpoints.outline import Shape, read_outline
from qexport.errors import InputError
from qexport.files.schema import Settings, problems

SUFFIXES = (".pth", ".pt")
TEMPLATE = "chat_template.jinja"
FIRST_PART, SECOND_PART = "consolidated.00.pth", "consolidated.01.pth"
EMBEDDING, HEAD, GATE = "tok_embeddings.weight", "output.weight", "layers.0.feed_forward.w1.weight"
# Keys that change nothing in the model, or whose effect the tensors' shapes show.
IGNORED_KEYS = {
    *("multiple_of", "ffn_dim_multiplier", "max_batch_size", "dropout", "bos_idx", "eos_idx"),
    *("use_kv_cache", "use_sdpa_with_kv_cache_op", "enable_dynamic_shape"),
}
# params.json says that RoPE is scaled, but not by how much. (width, layers) tells Meta's releases apart.
RELEASES = {(2048, 16): "3.2", (3072, 28): "3.2", (4096, 32): "3.1", (8192, 80): "3.1"}
ROPE_FACTORS = {"3.1": 8.0, "3.2": 32.0}
LLAMA_2_THETA, LLAMA_3_THETA = 10_000.0, 500_000.0


class Params(Settings):
    dim: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    norm_eps: PositiveFloat = 1e-5
    max_seq_len: PositiveInt | None = None
    rope_theta: PositiveFloat = LLAMA_2_THETA
    use_scaled_rope: bool = False
    rope_scale_factor: PositiveFloat | None = None  # ExecuTorch's key, as is the next
    use_hf_rope: bool = False  # the rows of wq and wk are in transformers' order already
    instruct: bool | None = None  # qexport's own key: a chat model and its base have the same files
    # From the tensors:
    vocab_size: PositiveInt
    hidden_dim: PositiveInt
    tied: bool

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def release(self) -> str | None:
        return RELEASES.get((self.dim, self.n_layers))

    @property
    def rope_factor(self) -> float | None:
        return self.rope_scale_factor or ROPE_FACTORS.get(self.release or "")

    @property
    def max_context(self) -> int:
        if self.max_seq_len:
            return self.max_seq_len
        if self.use_scaled_rope:
            return 131_072
        if self.rope_theta == LLAMA_3_THETA:
            return 8192
        return 16_384 if self.rope_theta > LLAMA_2_THETA else 4096  # Code Llama, Llama 2

    def config(self) -> dict[str, Any]:
        """The config.json of the same model."""
        rope = {"rope_type": "default", "rope_theta": self.rope_theta}
        if self.use_scaled_rope:
            rope |= {"rope_type": "llama3", "factor": self.rope_factor, "original_max_position_embeddings": 8192}
            rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        return {
            "model_type": "llama",
            "hidden_size": self.dim,
            "intermediate_size": self.hidden_dim,
            "num_hidden_layers": self.n_layers,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_kv_heads or self.n_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocab_size,
            "rms_norm_eps": self.norm_eps,
            "max_position_embeddings": self.max_context,
            "rope_parameters": rope,
            "tie_word_embeddings": self.tied,
        }

    def assumptions(self) -> list[str]:
        """What was derived because the checkpoint does not say it."""
        notes = []
        if self.use_scaled_rope and not self.rope_scale_factor:
            notes.append(
                f"RoPE is scaled by {self.rope_factor:g}, since the model has the shape of Llama {self.release}. "
                f'"rope_scale_factor" in {PARAMS} sets another factor.'
            )
        if not self.max_seq_len:
            notes.append(
                f"The longest context is taken to be {self.max_context}, as in Meta's models with this RoPE. "
                f'"max_seq_len" in {PARAMS} sets another.'
            )
        return notes


def weights_in(path: Path) -> Path | None:
    """The file of weights that a path stands for, unless it is in another format."""
    if path.is_file():
        return path if path.suffix.lower() in SUFFIXES else None
    if (path / CONFIG).is_file():
        return None
    if (path / FIRST_PART).is_file():
        return path / FIRST_PART
    if (path / ADAPTER_CONFIG).is_file():
        return None
    files = sorted(file for file in path.glob("*") if file.suffix.lower() in SUFFIXES and file.is_file())
    if len(files) > 1:
        raise InputError(f"{path} holds several checkpoints, such as {files[0].name} and {files[1].name}. Name one.")
    return files[0] if files else None


def tensors_in(content: dict[str, Any]) -> dict[str, Any]:
    """llama2.c saves them beside the optimizer's state, and with the prefix that torch.compile adds."""
    tensors = content["model"] if isinstance(content.get("model"), dict) else content
    return {str(name).removeprefix("_orig_mod."): tensor for name, tensor in tensors.items()}


def read_params(file: Path) -> Params:
    if file.name == FIRST_PART and file.with_name(SECOND_PART).exists():
        raise InputError(
            f"{file.parent} holds a model that is split for several GPUs ({SECOND_PART}). "
            "Export it from its Hugging Face form."
        )
    content = read_outline(file)
    shapes = tensors_in(content)
    for name in (EMBEDDING, GATE):
        if not isinstance(shapes.get(name), Shape) or len(shapes[name]) != 2:
            raise InputError(
                f"{file} is not a Llama in Meta's format: it has no matrix {name}. "
                "Load the weights into their transformers model, and export the folder that save_pretrained writes."
            )
    measured = {"vocab_size": shapes[EMBEDDING][0], "hidden_dim": shapes[GATE][0], "tied": HEAD not in shapes}
    try:
        params = Params.model_validate(_stated(file, content) | measured)
    except ValidationError as error:
        raise InputError(f"In the {PARAMS} of {file}, {next(problems(error))[1]}") from error
    if params.use_scaled_rope and not params.rope_factor:
        raise InputError(
            f"The {PARAMS} of {file} has use_scaled_rope but no factor, and the model has the shape of none of Meta's. "
            'Add "rope_scale_factor": 8 if it comes from Llama 3.1, or 32 if from Llama 3.2.'
        )
    return params


def _stated(file: Path, content: dict[str, Any]) -> dict[str, Any]:
    stated = dict(content["model_args"]) if isinstance(content.get("model_args"), dict) else {}  # llama2.c's
    if stated:
        stated["instruct"] = False  # llama2.c trains on plain text
    if _has_template(file):
        stated["instruct"] = True
    if file.with_name(PARAMS).is_file():
        stated |= read_json(file.with_name(PARAMS))
    if not stated.keys() - {"instruct"}:
        raise InputError(f"{file} has no {PARAMS} beside it. Copy there the one that came with the model.")
    stated = {key: value for key, value in stated.items() if key not in IGNORED_KEYS}
    for key, value in stated.items():
        if value and key not in Params.model_fields:
            raise InputError(
                f"The {PARAMS} of {file} sets {key!r}, which a plain float Llama does not have. "
                "Export this model from its Hugging Face form, or remove the key if it changes nothing."
            )
    return {key: value for key, value in stated.items() if key in Params.model_fields and value is not None}


def bare_tokenizer(weights: Path) -> Path | None:
    """The `tokenizer.model` beside the weights, unless there is a tokenizer in transformers' form."""
    file = weights.with_name("tokenizer.model")
    converted = any(weights.with_name(name).is_file() for name in ("tokenizer.json", TOKENIZER_CONFIG))
    return file if file.is_file() and not converted else None


def is_tiktoken(file: Path) -> bool:
    """Its lines are a token in base64 and a rank, whereas SentencePiece's file is binary."""
    with file.open("rb") as content:
        return bool(re.fullmatch(rb"[A-Za-z0-9+/=]+ \d+\s*", content.readline(1024)))


def _has_template(weights: Path) -> bool:
    config = weights.with_name(TOKENIZER_CONFIG)
    return weights.with_name(TEMPLATE).is_file() or (config.is_file() and bool(read_json(config).get("chat_template")))


def check_chat_format(weights: Path) -> None:
    """A chat model that is taken for a base model would get no template, and would not stop at the end of its turn."""
    if _has_template(weights):
        return
    instruct, tokenizer = read_params(weights).instruct, bare_tokenizer(weights)
    is_built_in = tokenizer is not None and is_tiktoken(tokenizer)  # only Llama 3's format is
    template = f"put the {TEMPLATE} of its Hugging Face form beside the weights"
    if instruct is None and not weights.with_name(TOKENIZER_CONFIG).is_file():
        as_chat = 'add "instruct": true there' if is_built_in else template
        raise InputError(
            f"{weights} may be a base model or a chat model, since Meta's format does not say which. "
            f'For a base model, add "instruct": false to its {PARAMS}. For a chat model, {as_chat}.'
        )
    if instruct and not is_built_in:
        raise InputError(
            f'The {PARAMS} of {weights} says "instruct": true, but qexport knows a chat format only for Llama 3\'s '
            f"own tokenizer.model. For this model, {template}."
        )
