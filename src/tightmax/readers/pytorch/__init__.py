"""The PyTorch reader, which records one run of the module."""
