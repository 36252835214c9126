"""Small language models on torch alone, written in the two common styles."""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 4096


class OptionalBiasNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(1 + 0.2 * torch.randn(width)), None

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, 1e-5)


class JointAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(width, 3 * width), nn.Linear(width, width), 0.0

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        dropout = self.dropout if self.training else 0
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=dropout, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class GPT(nn.Module):
    """As nanoGPT: a tied head, and the loss inside the forward."""

    def __init__(self, width=16):
        super().__init__()
        self.embed, self.attention = nn.Embedding(CLASSES, width), JointAttention(width)
        self.norm, self.lm_head = OptionalBiasNorm(width), nn.Linear(width, CLASSES, bias=False)
        self.embed.weight = self.lm_head.weight

    def hidden(self, tokens):
        x = self.embed(tokens)
        return self.norm(x + self.attention(x))

    def forward(self, tokens, targets=None):
        x = self.hidden(tokens)
        if targets is not None:
            logits = self.lm_head(x)
            loss = F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)
        else:
            logits, loss = self.lm_head(x[:, [-1]]), None
        return logits, loss


def apply_rotary_emb(xq, xk, freqs_cis):
    turns = freqs_cis[: xq.shape[1]].view(1, xq.shape[1], 1, xq.shape[-1] // 2)
    q, k = (torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns for x in (xq, xk))
    return torch.view_as_real(q).flatten(3).type_as(xq), torch.view_as_real(k).flatten(3).type_as(xk)


class GroupedAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.head_dim = width // 4
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(width, width // n, bias=False) for n in (1, 2, 2, 1))

    def forward(self, x, freqs_cis):
        xq, xk, xv = self.wq(x), self.wk(x), self.wv(x)
        xq, xk, xv = (each.view(*x.shape[:2], -1, self.head_dim) for each in (xq, xk, xv))
        xq, xk = apply_rotary_emb(xq, xk, freqs_cis=freqs_cis)
        xq, xk, xv = xq.transpose(1, 2), xk.transpose(1, 2), xv.transpose(1, 2)
        output = F.scaled_dot_product_attention(xq, xk, xv, is_causal=True, enable_gqa=True)
        return self.wo(output.transpose(1, 2).contiguous().view(x.shape))


class Titan(nn.Module):
    """As torchtitan's Llama: complex angles for more positions than a batch has. Its loss is on float32 logits."""

    def __init__(self, width=16):
        super().__init__()
        self.embed, self.attention = nn.Embedding(CLASSES, width), GroupedAttention(width)
        self.norm, self.output = nn.RMSNorm(width, 1e-5), nn.Linear(width, CLASSES)
        self.angles = torch.outer(torch.arange(512.0), 0.7 ** torch.arange(width // 8))

    def forward(self, tokens, targets=None):
        x, angles = self.embed(tokens), self.angles.to(tokens.device)
        x = self.norm(x + self.attention(x, torch.polar(torch.ones_like(angles), angles)))
        logits = self.output(x)
        loss = None
        if targets is not None:
            loss = F.cross_entropy(
                logits.flatten(0, 1).float(), targets.flatten(), label_smoothing=0.1, ignore_index=-1
            )
        return logits, loss


def batch(length=6, device="cpu", seed=0):
    tokens, targets = torch.randint(CLASSES, (2, 2, length), generator=torch.Generator().manual_seed(seed))
    targets[0, :2] = -1
    return tokens.to(device), targets.to(device)


def step(model, inputs):
    """The loss, and every parameter's gradient."""
    model.zero_grad()
    _, loss = model(*inputs)
    loss.backward()
    return {"loss": loss.detach()} | {name: each.grad for name, each in model.named_parameters()}
