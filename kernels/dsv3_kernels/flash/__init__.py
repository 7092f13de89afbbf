"""Causal latent attention in the manner of FlashAttention-2, with one rotary key for all heads.

A program holds a block of BM rows of one head, and streams blocks of BN rows of the other side
past it: queries hold and keys stream, except for the keys' gradients.

A score is a sum of up to three products, one for each piece of the width, so that nothing is
joined or padded: V3's 192 is 128 of the head's own key and 64 of the rotary one, and GLM's 256 is
128 + 64 + 64. Scores are kept in units of log 2, in which the exponential is one instruction.
"""
