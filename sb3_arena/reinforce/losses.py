"""REINFORCE's losses (Williams, 1992), one value for each step. Autograd takes their gradients."""

import torch as th

from sb3_arena.common.heads import Head


def policy_loss(log_probs: th.Tensor, advantages: th.Tensor) -> th.Tensor:
    """-(G - b) log pi(a | s), where the advantage G - b is the return less the baseline."""
    return -advantages * log_probs


@th.no_grad()
def importance_weights(
    log_probs: th.Tensor, behaviour_log_probs: th.Tensor, advantages: th.Tensor, clip_range: float, max_ratio: float
) -> th.Tensor:
    """rho = pi(a | s) / mu(a | s), which corrects for a step having been played by an earlier policy mu.

    A step whose ratio has already moved more than `clip_range` the way its advantage pushes counts for nothing, as in
    PPO (Schulman et al., 2017). The other way, the ratio is capped, so that one very old step cannot outweigh a batch.
    """
    ratios = (log_probs - behaviour_log_probs).exp()
    within_clip = (ratios - 1) * advantages.sign() <= clip_range
    return ratios.clamp(max=max(max_ratio, 1 + clip_range)) * within_clip


def value_loss(values: th.Tensor, returns: th.Tensor) -> th.Tensor:
    """(V(s) - G)^2"""
    return th.nn.functional.mse_loss(values, returns, reduction="none")


def logit_loss(logits: th.Tensor) -> th.Tensor:
    """The mean squared logit. Unlike an entropy bonus, it still pulls on an action whose chance is near 0.

    A logit far out of reach is one that a mask or a subclass has ruled out, and is left alone.
    """
    return logits.where(logits.abs() < 100, 0).square().mean(1)


def mask_loss(head: Head, outputs: th.Tensor, unmasked_outputs: th.Tensor) -> th.Tensor:
    """-log pi(allowed | s), where the network's first choice is a forbidden one.

    It teaches the network the masks, so that it also plays well where none is passed, as in SB3's `evaluate_policy`.
    On all steps it would also suppress seldom-allowed actions in the states that allow them.
    """
    choices = head.mode(outputs, th)
    errs = (head.mode(unmasked_outputs, th) != choices).reshape(len(outputs), -1).any(1)
    return errs * (head.log_prob(outputs, choices) - head.log_prob(unmasked_outputs, choices))


def approx_kl(log_probs: th.Tensor, old_log_probs: th.Tensor) -> th.Tensor:
    """(rho - 1) - log rho, whose mean over steps of the old policy is the KL divergence from it."""
    log_ratios = log_probs - old_log_probs
    return log_ratios.expm1() - log_ratios
