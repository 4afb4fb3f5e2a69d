def centred(rewards):
    return rewards - rewards.mean()
