from orarl.algorithm import term


@term(columns=("ref_log_probs",), whole_groups=False, importance_weighted=False)
def kl(inputs, coef):
    gap = inputs.columns["ref_log_probs"] - inputs.log_probs
    value = inputs.token_mean(gap.expm1() - gap)
    return coef * value, {"own/kl": value}
