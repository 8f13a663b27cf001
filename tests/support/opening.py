"""A checkpoint as an export plans, opens and checks it, in the test's own process."""

import qexport
from qexport.models.sections import Decoder
from qexport.quantize.checkpoint import open_checkpoint

from support.pipeline import CONTEXT


def planned(model, **options):
    return qexport.plan_export(model, "SM8550", context=CONTEXT, **options)


def opened(model, **options):
    return open_checkpoint(planned(model, **options))


def checked(checkpoint):
    """The float model that would be quantized, once it has passed the float check."""
    decoder = Decoder(checkpoint.float_model(), CONTEXT)
    checkpoint.check(decoder, decoder.section)
    return decoder.model
