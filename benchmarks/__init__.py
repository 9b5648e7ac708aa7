"""Speed and memory, measured beside the floor that memory allows. Run `python -m benchmarks --help`."""
