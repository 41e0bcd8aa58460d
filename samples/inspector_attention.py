"""Find the rows of an attention map that a mask wiped out, then browse it. Try `1`, `0,0`, then `b`."""

import torch

from fxdebug import TensorInspector

torch.manual_seed(0)
allowed = torch.tensor([[True, True, False], [False, False, False], [True, True, True]])
attention = torch.randn(3, 3).masked_fill(~allowed, -torch.inf).softmax(-1)

inspector = TensorInspector(attention)
inspector.print_string()
print("NaN at", inspector.check_value("nan"))
print("above a half at", inspector.check_value(lambda t: t > 0.5))
inspector.interactive_print("attention")
