"""The model's forward passes, in plain torch. This package knows no device, and imports neither verl nor Ray.

To follow a micro-batch to its log-probs, read `policy`, `packing`, `attention` and `head`, in that order.
`decoding` holds the KV cache of generation, and `padded` is the plain path with which the others are compared.
`recurrent`, `convolution` and `indexed` are for the models that mix tokens in other ways than dense attention.

Shapes: B rows, T packed tokens, N scored tokens, H hidden size, D head size, V vocabulary.
"""
