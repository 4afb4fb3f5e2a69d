name: rloo
estimator: rloo
