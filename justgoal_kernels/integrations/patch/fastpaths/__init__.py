"""The fast paths that serve any `nn.Module`, in the order in which they are tried."""

from . import activations, gated_norms, handover, linears, mlp, norms, residuals, rotary

PATHS = (
    norms.PATH,
    gated_norms.PATH,
    activations.SPELT_OUT_GELU,
    mlp.PATH,
    rotary.WITH_NORMS,
    rotary.ALONE,
    residuals.SUM,
    residuals.FORK,
    linears.PATH,
    activations.GATE,
    handover.PATH,
)
