# The Python blocks of docs/operators/adamw.md.

import ulpcheck


def my_adamw(params, grads, exp_avgs, exp_avg_sqs, *, step, lr, betas, eps, weight_decay):
    beta1, beta2 = betas
    for w, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs):
        m.lerp_(g, 1 - beta1)
        v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
        denominator = (v / (1 - beta2**step)).sqrt() + eps
        w.mul_(1 - lr * weight_decay).addcdiv_(m, denominator, value=-lr / (1 - beta1**step))


ulpcheck.verify("adamw", my_adamw, examples=0)


from functools import partial

import torch

ulpcheck.verify("adamw", partial(torch.optim.AdamW, fused=True), layouts="contiguous", examples=0)


w, g, m, v = torch.randn(1000), torch.randn(1000), torch.zeros(1000), torch.zeros(1000)
before = {"params": [w.clone()], "grads": [g], "exp_avgs": [m.clone()], "exp_avg_sqs": [v.clone()]}
my_adamw([w], [g], [m], [v], step=1, lr=0.1, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)

judgement = ulpcheck.judge(
    "adamw", before | {"lr": 0.1}, {"params": [w], "exp_avgs": [m], "exp_avg_sqs": [v]}
)
assert judgement.verdict == "pass"
