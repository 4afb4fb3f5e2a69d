name: cispo
loss: cispo
