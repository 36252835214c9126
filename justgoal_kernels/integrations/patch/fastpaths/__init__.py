"""The fast paths that serve any `nn.Module`, in the order in which they are tried."""

from . import activations, functions, gated_norms, handover, head, linears, mlp, norms, residuals, rotary

PATHS = (
    norms.PATH,
    gated_norms.PATH,
    activations.SPELT_OUT_GELU,
    head.PATH,
    functions.LOSS,
    functions.ATTENTION,
    functions.LAYER_NORM,
    functions.RMS_NORM,
    mlp.PATH,
    rotary.WITH_NORMS,
    rotary.ALONE,
    residuals.SUM,
    residuals.FORK,
    linears.PATH,
    activations.GATE,
    handover.PATH,
)
