"""Where the numerical tests run: a CPU in float32, or with LIT_REASON_TEST_DEVICE=cuda a GPU in bf16."""

import os

import torch

DEVICE = os.environ.get("LIT_REASON_TEST_DEVICE", "cpu")
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16
# Of one token's log-prob, on tiny models with large weights.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.25}
