"""Is torch's softmax faster than composing it from exp and sum?"""

import torch

import attnbench


@attnbench.suite(context=[2048, 8192], width=[1, 4])
def softmax(context, width, device):
    x = torch.randn(width, context, device=device)
    return {
        "composed": lambda: x.exp() / x.exp().sum(-1, keepdim=True),
        "fused": lambda: x.softmax(-1),
    }
