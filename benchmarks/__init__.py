"""Speed, memory and coverage of fx_samepad. Run `python -m benchmarks --help`."""
