"""The rules of ATen's operators, by family. Importing this fills the table."""

from ulpcheck.props.tracing.aten import elementwise, layers, moving, ordering, reductions  # noqa: F401
from ulpcheck.props.tracing.aten.complex import BY_PARTS as BY_PARTS
from ulpcheck.props.tracing.aten.rewritten import REWRITTEN as REWRITTEN
from ulpcheck.props.tracing.aten.rewritten import for_the_cpu as for_the_cpu

# These change an argument, which their schemas do not say.
UPDATING = ("batch_norm", "instance_norm")
# torch's own way to take these apart may end in a library's call for the whole of them.
BY_THE_COMPILER = ("lstm",)
# Their decompositions widen half precision first. torch's own kernels, or their gradients, round each step.
UNFUSED = (
    *("linalg_cross", "glu", "logit", "sinc", "special_entr", "logaddexp2"),
    *("mse_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy"),
)
