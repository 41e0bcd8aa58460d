"""Joints to other tools: pytest, torch.compile and torch.distributed."""
