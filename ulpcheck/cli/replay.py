"""`ulpcheck replay`."""

from ulpcheck.cli import options
from ulpcheck.runs.importing import imported, operator_named


def replay(
    case: options.CaseArgument,
    kernel: options.KernelOption = None,
    device: options.OtherDeviceOption = None,
    operator: options.OperatorOption = None,
) -> None:
    """Run a failure's case again."""
    from ulpcheck import api

    function = imported(kernel) if kernel else None
    own = operator_named(operator) if operator else None
    if not kernel:
        options.say("ulpcheck: no --kernel was given, so this runs torch's own kernel, or the reference")
    options.conclude(api.replay(case, function, device=device, operator=own))
