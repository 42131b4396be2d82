"""Each module has `run(bench)`, which yields rows. Its name selects it on the command line."""
