"""The PyTorch reader, which records one run of a copy of the module."""
