"""The terms that a method's settings name."""

from typing import Any

from orarl import plugins
from orarl.algorithm import losses, policy_losses
from orarl.algorithm.aggregation import Aggregation
from orarl.algorithm.objective import Term
from orarl.algorithm.settings import AlgorithmConfig
from orarl.errors import InputError, suggest


def built_in(function: Any, **arguments: Any) -> Term:
    total = arguments["aggregate"].total if "aggregate" in arguments else None
    return Term(f"{function.__module__}:{function.__name__}", "algorithm.loss", arguments, total)


def chosen_terms(settings: AlgorithmConfig, token_limit: int, teacher_coef: float = 0.0) -> list[Term]:
    """The loss that `algorithm.loss` names, a teacher's term, and then those of `algorithm.terms`."""
    known = _built_in_losses(settings, token_limit, teacher_coef)
    if settings.loss not in known and not plugins.is_reference(settings.loss):
        raise InputError(
            f"algorithm.loss={settings.loss} is unknown. Use {', '.join(known)} or file.py:function."
            + suggest(settings.loss, known)
        )
    loss = known.get(settings.loss) or Term(settings.loss, "algorithm.loss", settings.loss_args)
    plugins.check_call(loss.function, dict(loss.arguments), "algorithm.loss_args")
    terms = [loss, known["distill"]] if teacher_coef and settings.loss != "distill" else [loss]
    for reference in settings.terms:
        name = plugins.short_name(reference)
        terms.append(Term(reference, "algorithm.terms", settings.term_args.get(name, {})))
        plugins.check_call(terms[-1].function, dict(terms[-1].arguments), f"algorithm.term_args.{name}")
    return terms


def _built_in_losses(settings: AlgorithmConfig, token_limit: int, teacher_coef: float) -> dict[str, Term]:
    usual = {"dr_grpo": "seq-mean-token-sum-norm", "luffy": "seq-mean-token-sum-norm", "gspo": "seq-mean-token-mean"}
    aggregate = Aggregation(settings.aggregation or usual.get(settings.loss, "token-mean"), token_limit)
    clip = {"clip_low": settings.clip_low, "clip_high": settings.clip_high}
    ppo = {"aggregate": aggregate, "dual_clip": settings.dual_clip, **clip}
    return {
        "ppo": built_in(policy_losses.ppo_loss, **ppo),
        "dr_grpo": built_in(policy_losses.ppo_loss, **ppo),
        "gspo": built_in(policy_losses.gspo_loss, aggregate=aggregate, **clip),
        "cispo": built_in(policy_losses.cispo_loss, aggregate=aggregate, cap=settings.cispo_cap),
        "luffy": built_in(policy_losses.luffy_loss, aggregate=aggregate, gamma=settings.luffy_gamma),
        "distill": built_in(policy_losses.distillation_loss, coef=teacher_coef, **ppo),
        "cross_entropy": built_in(losses.cross_entropy_loss, aggregate=aggregate),
        "likelihood": built_in(losses.likelihood_loss),
        "listwise": built_in(
            losses.listwise_loss,
            length_normalize_policy=settings.length_normalize_policy,
            clip_coef=settings.listwise_clip_coef if settings.listwise_clip else 0.0,
            clip_baseline=settings.listwise_clip_baseline,
            **clip,
        ),
    }
