"""The model that an export names, found and checked without reading its weights."""

from typing import NamedTuple

from qexport.checkpoints import formats, meta
from qexport.checkpoints.adapters import changes_tables, check_adapter, check_shapes, vocabulary_with
from qexport.checkpoints.architecture import Architecture, is_multimodal, read_architecture
from qexport.checkpoints.base_model import check_base
from qexport.checkpoints.contents import ADAPTER_CONFIG, check_merged, has_tokenizer
from qexport.checkpoints.outline import read_outline
from qexport.checkpoints.source import NO_ADAPTER, Adapter, Source, check_tokenizer, locate, means_no_adapter
from qexport.checkpoints.vision import has_exportable_encoder, read_vision
from qexport.errors import InputError
from qexport.plan.option_errors import blaming
from qexport.plan.options import ExportOptions


class PlannedModel(NamedTuple):
    source: Source
    adapter: Adapter | None
    architecture: Architecture
    notes: list[str]  # they go into the manifest, so they name no path
    adapts_tables: bool = False


def plan_model(options: ExportOptions) -> PlannedModel:
    with blaming("model"):
        source, config = locate(options.model, options.revision)
        architecture = read_architecture(config, options.model)
        notes = []
        if options.images:
            architecture = architecture.model_copy(update={"vision": read_vision(config, options.model)})
        elif is_multimodal(config):
            hint = " With --images FOLDER its image encoder is exported too." * has_exportable_encoder(config)
            notes.append(f"Only the text model ({architecture.model_type}) is exported: images are left out.{hint}")
        if source.revision is None:
            notes += _check_files(source)
        if not source.meta_file():
            source.check_one_save()
        if not options.adapter:
            _refuse_dropped_adapter(source, options.model)
    if not options.adapter or means_no_adapter(options.adapter):
        return PlannedModel(source, None, architecture, notes)

    with blaming("adapter"):
        # A repository that holds both gives its adapter from the model's commit.
        revision = source.revision if options.adapter == source.location else None
        found, adapter_config = locate(options.adapter, revision, ADAPTER_CONFIG)
        adapter = Adapter(**dict(found))
        check_adapter(adapter, adapter_config)
        local = adapter.downloaded()  # only its tensors' shapes say whether it fits, and whether it adds tokens
        check_shapes(local, adapter_config, architecture)
        vocabulary = vocabulary_with(local, architecture.vocabulary)
        if adapter.location != (source.location if source.revision else str(source.folder())):
            _refuse_second_adapter(source, options.model)
            if not check_base(options.adapter, adapter_config, source):
                notes.append("The adapter fits the model's shapes. Its config does not show that this is its base.")
    if vocabulary != architecture.vocabulary:
        notes.append(f"The adapter changes the vocabulary from {architecture.vocabulary} to {vocabulary} tokens.")
    if has_tokenizer(local.folder()):
        notes.append("The tokenizer is the adapter's.")
    architecture = architecture.model_copy(update={"vocabulary": vocabulary})
    return PlannedModel(source, adapter, architecture, notes, changes_tables(local))


def _check_files(source: Source) -> list[str]:
    """Check a local model's files, and return the notes on them."""
    weights = source.weights()
    check_tokenizer(source.folder())
    if file := source.meta_file():
        meta.check_chat_format(file)
        return meta.read_params(file).assumptions()
    check_merged(source.location, read_outline(weights[0]))
    return []


def _refuse_dropped_adapter(source: Source, name: str) -> None:
    """Nothing in the files tells merged weights, as torchtune saves them, from a base that lies beside its adapter."""
    folders = formats.adapter_folders(source.file_names())
    if not folders:
        return
    if source.revision is None:
        merge = f"--adapter {source.folder() / folders[0]}"
    else:
        merge = f"--adapter {source.location}" if folders[0] == "." else f"a download of {folders[0]} as --adapter"
    raise InputError(
        f"{name} holds an adapter beside the model's weights, and nothing says whether it is merged into them. "
        f"If it is not, pass {merge}. If it is, or to leave it out, pass --adapter {NO_ADAPTER}."
    )


def _refuse_second_adapter(source: Source, name: str) -> None:
    if "." in formats.adapter_folders(source.file_names()):
        raise InputError(
            f"{name} holds an adapter of its own, which would be left out for the one that --adapter names. If it is "
            "merged already or not wanted, export a copy of the model without the adapter's files. If both are "
            "wanted, merge it first with PEFT's merge_and_unload."
        )
