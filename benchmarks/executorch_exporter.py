"""The peer of the benchmarks: ExecuTorch's own Qualcomm LLM exporter, run from its wheel with SmolLM2's recipe.

python benchmarks/executorch_exporter.py prepare WORK_DIR [LLAMA_CHECKPOINT]
python benchmarks/executorch_exporter.py export WORK_DIR CALIBRATION.txt SOC
python benchmarks/executorch_exporter.py simulate WORK_DIR CALIBRATION.txt SOC [SOC ...]

The wheel cannot do this unaided: it converts checkpoints with torchtune, which does not import beside this
torchao, it lacks the model's parameter file, and it takes calibration text only from a download. `prepare`
supplies the first two and is not timed.
"""

import json
import os
import re
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, WINDOWS = 1024, 2
RENAMES = [
    (r"^model\.", ""),
    (r"^embed_tokens", "tok_embeddings"),
    (r"^lm_head", "output"),
    (r"self_attn\.(\w)_proj", r"attention.w\1"),
    (r"input_layernorm", "attention_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"mlp\.gate_proj", "feed_forward.w1"),
    (r"mlp\.down_proj", "feed_forward.w2"),
    (r"mlp\.up_proj", "feed_forward.w3"),
]


def prepare(work, checkpoint=MODEL):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    config, tensors = model.config, {}
    pairs_side_by_side = torch.arange(config.head_dim).view(2, -1).T.flatten()
    for name, tensor in model.state_dict().items():
        if re.search("[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, config.head_dim))[:, pairs_side_by_side].flatten(0, 1)
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.clone()
    work.mkdir(parents=True, exist_ok=True)
    torch.save(tensors, work / "weights.pth")
    keys = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "n_layers": "num_hidden_layers"}
    keys |= {"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads"}
    keys |= {"norm_eps": "rms_norm_eps", "vocab_size": "vocab_size"}
    parameters = {theirs: getattr(config, ours) for theirs, ours in keys.items()}
    (work / "parameters.json").write_text(json.dumps(parameters | {"rope_theta": config.rope_parameters["rope_theta"]}))


def do_without_torchtune():
    """The exporter imports it, and only converting a checkpoint calls it."""
    for module in ("torchtune", "torchtune.models", "torchtune.models.convert_weights", "torchtune.training"):
        sys.modules[module] = mock.MagicMock()


def export(work, calibration, soc):
    from qexport.host import sdk

    sdk.activate()
    # An empty root makes it skip QNN's native Hadamard op. Its reference file and op count are made that way.
    os.environ["QNN_SDK_ROOT"] = ""
    do_without_torchtune()

    def windows(tokenizer, *_, **__):
        tokens = tokenizer.encode(
            calibration.read_text(encoding="utf-8")[: 16 * CONTEXT * WINDOWS], bos=False, eos=False
        )
        vocabulary = json.loads((work / "parameters.json").read_text())["vocab_size"]
        tokens = [token % vocabulary for token in tokens]
        return [tokens[index * CONTEXT :][:CONTEXT] for index in range(WINDOWS)]

    flags = {
        "decoder_model": "smollm2_135m",
        "checkpoint": work / "weights.pth",
        "params": work / "parameters.json",
        "soc_model": soc,
        "model_mode": "hybrid",
        "max_seq_len": CONTEXT,
        "prefill_ar_len": 128,
        "calib_tasks": "wikitext",
        "prompt": "Hello",
        "build_folder": "build-android",
        "artifact": work,
    }
    sys.argv[1:] = ["--compile_only", *(str(part) for name, value in flags.items() for part in (f"--{name}", value))]
    package = "executorch.examples.qualcomm.oss_scripts.llama"
    from executorch.backends.qualcomm.qnn_preprocess import QnnBackend

    from qexport.htp.cycles import watching_compiler

    build, counts = QnnBackend._build_op_wrappers, []

    def counted(*arguments):
        counts.append(len(ops := build(*arguments)))
        return ops

    with (
        mock.patch(f"{package}.dataset.builders.collect_lm_eval_tokens", windows),
        mock.patch.object(QnnBackend, "_build_op_wrappers", counted),
        watching_compiler() as costs,
    ):
        runpy.run_module(f"{package}.llama", run_name="__main__")
    facts = {"qnn_ops": sum(counts), "bytes": next(work.glob("*.pte")).stat().st_size}
    (work / "file.json").write_text(json.dumps(facts | {name: cost.microseconds for name, cost in costs.items()}))


def simulate(work, calibration, *socs):
    """Write each chip's simulated costs. The graphs are built once, since they are the same from V73 on."""
    from qexport.host import sdk

    sdk.activate()
    import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as adaptor
    from executorch.backends.qualcomm.qnn_preprocess import QnnBackend, flatbuffer_to_option
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset, _soc_info_table
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer

    from qexport.host.isolation import run_in_fork
    from qexport.htp.cycles import watching_compiler

    preprocess, options = QnnBackend.preprocess_multimethod, []

    def noting_options(programs, specs):
        options.append(flatbuffer_to_option(next(iter(specs.values()))[0][0].value))
        return preprocess(programs, specs)

    def compile_for(soc, names, ops):
        options[0].soc_info = _soc_info_table[QcomChipset[soc]]
        with watching_compiler() as costs:
            manager = adaptor.QnnManager(option_to_flatbuffer(options[0]))
            manager.InitBackend()
            manager.InitContext(names)
            size = len(manager.Compile(names, ops))
        return {"bytes": size} | {name: cost.model_dump() for name, cost in costs.items()}

    def compiler(manager):
        def compile_for_each(names, ops):
            manager.Destroy()
            results = {soc: run_in_fork(soc, partial(compile_for, soc, names, ops)) for soc in map(str, socs)}
            (work / "simulated.json").write_text(json.dumps(results))
            os._exit(0)

        return compile_for_each

    with (
        mock.patch.object(QnnBackend, "preprocess_multimethod", noting_options),
        mock.patch.object(QnnBackend, "_get_compile_func", compiler),
    ):
        export(work, calibration, socs[0])


if __name__ == "__main__":
    {"prepare": prepare, "export": export, "simulate": simulate}[sys.argv[1]](*map(Path, sys.argv[2:]))
