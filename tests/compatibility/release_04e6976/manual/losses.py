# The Python blocks of docs/operators/losses.md.

import torch
import torch.nn.functional as F
import ulpcheck


def loss(logits, target, ignore_index):
    kept = target != ignore_index
    rows = F.log_softmax(logits.float(), 1).gather(1, (target * kept)[:, None])[:, 0]
    return (-rows.where(kept, 0).sum() / kept.sum()).to(logits.dtype)


ulpcheck.verify("cross_entropy", loss, dtype=torch.bfloat16, shape=(None, 50), examples=20)
