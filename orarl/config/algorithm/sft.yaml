name: sft
oracle: true
collect: [oracle]
stages: []
loss: cross_entropy
