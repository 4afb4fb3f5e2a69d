name: opmd
estimator: opmd
