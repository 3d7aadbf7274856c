"""The .pt2 archives of torch.export."""
