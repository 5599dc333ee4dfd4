"""Online and incremental solvers."""
