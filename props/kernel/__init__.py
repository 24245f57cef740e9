"""From a case to an outcome: calling the kernel."""
