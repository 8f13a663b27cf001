"""SmolVLM-256M's image encoder in QNN's cycle simulation: qexport's, ExecuTorch's, and the arithmetic alone.

python benchmarks/encoder.py BUNDLE [--no-peer]

BUNDLE is an export of smolvlm_256m with --images, for a chip with HTP V73 or later. None of the times is a device's.
The limit is the encoder's multiplications at the rate of the simulated chip's matrix unit.
"""

import sys
import tempfile
from pathlib import Path

import torch
from executorch_exporter import do_without_torchtune

import qexport
from qexport.bundle.manifest import QUANTIZED_ENCODER
from qexport.data.pictures import pixels_of, probe_picture
from qexport.host import sdk
from qexport.plan.speed import speed_table
from qexport.quantized.model import QuantizedModel

SOC = "SA8255"


def ours(bundle):
    from qexport.htp.compile_options import CompileOptions
    from qexport.htp.encoder_interface import EncoderInterface
    from qexport.htp.lower import compile_shard
    from qexport.htp.passes import templates_of

    interface = EncoderInterface.of(QuantizedModel(bundle.path / QUANTIZED_ENCODER))
    options = CompileOptions(SOC, (len(interface.model.wiring.layers),), False, False)
    with tempfile.NamedTemporaryFile() as file:
        shard = compile_shard(interface, templates_of(interface.model, *interface.methods), options, 0, Path(file.name))
    return shard.compilation.simulated["forward"].microseconds


def peers(bundle):
    """Its own module and recipe, through its usual lowering. The weights' values do not change the cycles."""
    do_without_torchtune()
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils
    from executorch.examples.qualcomm.oss_scripts.llama.encoder.encoder_quant_recipe import SmolVLMEncoderQuantRecipe
    from executorch.examples.qualcomm.oss_scripts.llama.model.vision_encoder import Idefics3VisionEncoder
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from transformers import AutoConfig

    from qexport.htp.cycles import watching_compiler

    form = bundle.manifest.pictures.format
    inputs = (torch.from_numpy(pixels_of(probe_picture(form.side), form)),)
    encoder = Idefics3VisionEncoder(AutoConfig.from_pretrained(bundle.manifest.model.location)).float().eval()
    quantizer = QnnQuantizer(soc_model=QcomChipset[SOC])
    quantizer.set_recipe(SmolVLMEncoderQuantRecipe().recipe)
    prepared = prepare_pt2e(torch.export.export(encoder, inputs).module(), quantizer)
    prepared(*inputs)
    specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset[SOC], utils.generate_htp_compiler_spec(False))
    with watching_compiler() as costs:
        utils.to_edge_transform_and_lower_to_qnn(convert_pt2e(prepared), inputs, specs)
    return sum(cost.microseconds for cost in costs.values())


@torch.no_grad()
def main(folder, *flags):
    sdk.activate()
    bundle = qexport.Bundle.open(folder)
    model = bundle.manifest.model.architecture
    vision = model.vision
    products = vision.layers * vision.patches * (vision.layer_weights + 2 * vision.patches * vision.width)
    limit, own = products / 1e6 * speed_table().rates[SOC].weight_per_token, ours(bundle)
    print(f"RESULT qexport: {own / 1000:.1f} ms, {own / limit:.1f} times the limit of {limit / 1000:.1f}", flush=True)
    if "--no-peer" not in flags:
        theirs = peers(bundle)
        print(f"RESULT ExecuTorch: {theirs / 1000:.1f} ms, so qexport takes {own / theirs:.2f} of its time")


if __name__ == "__main__":
    main(*sys.argv[1:])
