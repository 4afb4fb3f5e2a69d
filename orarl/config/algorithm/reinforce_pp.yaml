name: reinforce_pp
estimator: reinforce_pp
