name: sft
oracle: true
collect: [media, oracle]
stages: []
loss: cross_entropy
