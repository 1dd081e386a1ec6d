"""The PyTorch twins of the models in `tests/bench/zoo`, under the same file names."""
