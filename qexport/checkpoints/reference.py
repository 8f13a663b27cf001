"""The model as its users run it, for the float check.

Transformers finds and reads the files itself, a multimodal model stays whole, and PEFT runs the adapter unmerged. So a
mistake in qexport's own loading, resizing or merging shows as a difference.
"""

from typing import Any

from qexport.checkpoints.adapters import vocabulary_with
from qexport.checkpoints.contents import CONFIG
from qexport.checkpoints.loading import auto_class, empty_model, load_base, make_tables_float32, text_model_name
from qexport.checkpoints.precision import compute_in_float32, mark_mapped, stored_type
from qexport.checkpoints.source import Adapter, Source
from qexport.checkpoints.weights import read_weights


def reference_model(source: Source, adapter: Adapter | None) -> Any:
    """Both are local."""
    model = load_base(source) if source.meta_file() else _from_folder(source)  # transformers cannot read Meta's files
    compute_in_float32(model)
    if adapter:
        from peft import PeftModel

        make_tables_float32(model, adapter)
        model.resize_token_embeddings(vocabulary_with(adapter, model.config.get_text_config().vocab_size))
        model = PeftModel.from_pretrained(model, adapter.location, torch_device="cpu")
    mark_mapped(model)
    return model.eval()


def _from_folder(source: Source) -> Any:
    empty = empty_model(source)
    with stored_type(type(empty), read_weights(source)) as dtype:
        return auto_class(empty.config).from_pretrained(
            str(source.folder()),
            # Sent to look where nothing can lie, transformers applies no adapter that lies beside its merged weights.
            adapter_kwargs={"subfolder": CONFIG},
            key_mapping=_renamings(empty),
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            weights_only=True,
        )


def _renamings(empty: Any) -> dict[str, str]:
    """For transformers to apply in turn. They are stated apart from the loader's, so that its mistakes show."""
    renamings = {
        r"^(?:(?:_\w+|module|pretrained_model|base_model\.model)\.)+": "",
        r"^model\.(?:_\w+\.)+": "model.",
        **{rf"\.{wrapper}\.": "." for wrapper in ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")},
    }
    text_model = text_model_name(empty)
    if text_model == "model":
        return renamings | {r"^model\.language_model\.": "model.", r"^language_model\.": ""}
    parts = dict(empty.get_decoder().named_children())
    return renamings | {rf"^model\.{part}\.": f"{text_model}.{part}." for part in parts}
