"""The PyTorch reader, which goes through `torch.export`."""
