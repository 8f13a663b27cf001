"""The compile spec: the chip and the options that QNN's compiler and the device's runtime read."""

from typing import Any

from executorch.backends.qualcomm.serialization.qc_schema import HtpArch, HtpInfo, QcomChipset, SocInfo
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option, option_to_flatbuffer
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.exir.backend.compile_spec_schema import CompileSpec

from qexport.htp.compile_options import CompileOptions
from qexport.quant_recipes.socs import Soc, find_soc


def compile_specs(options: CompileOptions, spill_fill_bytes: int = 0) -> list[Any]:
    backend = qnn.generate_htp_compiler_spec(
        use_fp16=False,
        use_weight_sharing=options.weight_sharing,
        use_multi_contexts=len(options.shards) > 1,
    )
    backend.htp_options.max_sf_buf_size = spill_fill_bytes  # shards share one scratch buffer of this size
    known = options.soc in QcomChipset.__members__
    chip = QcomChipset[options.soc] if known else QcomChipset.SM8550
    (spec,) = qnn.generate_qnn_executorch_compiler_spec(chip, backend, shared_buffer=options.shared_buffer)
    return [spec if known else _for_chip(spec, find_soc(options.soc))]


def _for_chip(spec: Any, soc: Soc) -> Any:
    """For a chip outside ExecuTorch's enum. The compiler takes QNN's own id, and the device's runtime only logs it."""
    options = flatbuffer_to_option(spec.value)
    options.soc_info = SocInfo(soc.qnn_id, HtpInfo(HtpArch(soc.htp), soc.vtcm_mb))
    return CompileSpec(spec.key, option_to_flatbuffer(options))
