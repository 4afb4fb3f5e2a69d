"""Build the loss terms that a method's settings name."""

from collections.abc import Callable
from typing import Any

from orarl import plugins
from orarl.algorithm import losses, policy_losses
from orarl.algorithm.aggregation import Aggregation
from orarl.algorithm.objective import Term
from orarl.algorithm.settings import AlgorithmConfig
from orarl.errors import InputError, suggest

# The losses whose papers average in another way than over all tokens.
DEFAULT_AGGREGATIONS = {
    "dr_grpo": "seq-mean-token-sum-norm",
    "luffy": "seq-mean-token-sum-norm",
    "gspo": "seq-mean-token-mean",
}


def built_in_term(function: Callable[..., Any], **arguments: Any) -> Term:
    """Return the term for one of this package's loss functions."""
    return Term(
        import_path=f"{function.__module__}:{function.__name__}",
        config_key="algorithm.loss",
        arguments=arguments,
        total=arguments["aggregate"].total if "aggregate" in arguments else None,
    )


def chosen_terms(settings: AlgorithmConfig, token_limit: int, teacher_coef: float = 0.0) -> list[Term]:
    """Return the term of `algorithm.loss`, then a teacher's term if there is one, then those of `algorithm.terms`."""
    builtin_losses = _build_builtin_losses(settings, token_limit, teacher_coef)
    if settings.loss in builtin_losses:
        loss = builtin_losses[settings.loss]
    elif plugins.is_import_path(settings.loss):
        loss = Term(settings.loss, "algorithm.loss", settings.loss_args)
    else:
        raise InputError(
            f"algorithm.loss={settings.loss} is unknown. Use {', '.join(builtin_losses)} or file.py:function."
            + suggest(settings.loss, builtin_losses)
        )
    plugins.check_call(loss.function, dict(loss.arguments), "algorithm.loss_args")

    terms = [loss]
    if teacher_coef and settings.loss != "distill":
        terms.append(builtin_losses["distill"])
    for import_path in settings.terms:
        name = plugins.short_name(import_path)
        term = Term(import_path, "algorithm.terms", settings.term_args.get(name, {}))
        plugins.check_call(term.function, dict(term.arguments), f"algorithm.term_args.{name}")
        terms.append(term)
    return terms


def _build_builtin_losses(settings: AlgorithmConfig, max_response_tokens: int, teacher_coef: float) -> dict[str, Term]:
    """Return a term for each built-in value of `algorithm.loss`."""
    aggregation_name = settings.aggregation or DEFAULT_AGGREGATIONS.get(settings.loss, "token-mean")
    aggregate = Aggregation(aggregation_name, max_response_tokens)
    clip_settings = {"clip_low": settings.clip_low, "clip_high": settings.clip_high}
    ppo_settings = {"aggregate": aggregate, "dual_clip": settings.dual_clip, **clip_settings}
    return {
        "ppo": built_in_term(policy_losses.ppo_loss, **ppo_settings),
        "dr_grpo": built_in_term(policy_losses.ppo_loss, **ppo_settings),
        "gspo": built_in_term(policy_losses.gspo_loss, aggregate=aggregate, **clip_settings),
        "cispo": built_in_term(policy_losses.cispo_loss, aggregate=aggregate, cap=settings.cispo_cap),
        "luffy": built_in_term(policy_losses.luffy_loss, aggregate=aggregate, gamma=settings.luffy_gamma),
        "distill": built_in_term(policy_losses.distillation_loss, coef=teacher_coef, **ppo_settings),
        "cross_entropy": built_in_term(losses.cross_entropy_loss, aggregate=aggregate),
        "likelihood": built_in_term(losses.likelihood_loss),
        "listwise": built_in_term(
            losses.listwise_loss,
            length_normalize_policy=settings.length_normalize_policy,
            clip_coef=settings.listwise_clip_coef if settings.listwise_clip else 0.0,
            clip_baseline=settings.listwise_clip_baseline,
            **clip_settings,
        ),
    }
