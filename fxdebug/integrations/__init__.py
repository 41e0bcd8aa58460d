"""Entry points for other tools: pytest and torch.compile."""
