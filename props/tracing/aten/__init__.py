"""The rules of ATen's operators, by family. Importing this fills the table."""

from ulpcheck.props.tracing.aten import elementwise, layers, moving, ordering, reductions  # noqa: F401
