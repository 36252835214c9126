"""An attention block on packed documents, run as a padded batch and as one flat sequence."""

import torch

import justgoal_kernels as jg

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(1, 512, 8, 64, device=device, dtype=torch.bfloat16, requires_grad=True)  # [B, S, H, D]
weight = torch.ones(64, device=device, requires_grad=True)
h = jg.rms_norm(x, weight=weight, eps=1e-6)

# Documents of 200 and 300 tokens, then padding.
ids = torch.tensor([[0] * 200 + [1] * 300 + [-1] * 12], device=device)
q = h.transpose(1, 2)
padded = jg.attention(q, q, q, is_causal=True, document_ids=ids).transpose(1, 2)

offsets = torch.tensor([0, 200, 500], device=device, dtype=torch.int32)
flat = jg.varlen_attention(h[0], h[0], h[0], offsets, offsets, 300, 300, is_causal=True)

torch.testing.assert_close(padded[0], flat, atol=0.03, rtol=0.03)
flat.sum().backward()
print(jg.explain(jg.attention, q, q, q, is_causal=True, document_ids=ids))
