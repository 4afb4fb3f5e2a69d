name: mixture
