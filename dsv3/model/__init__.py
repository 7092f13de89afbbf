"""The equations of DeepSeek-V3, written for one device.

Equation numbers are those of the technical report (arXiv:2412.19437). Shapes:

    B sequences    S positions     T tokens (B·S)   D hidden    V vocabulary
    H heads        N, R the plain and the rotary part of a head     C the key-value latent
    E experts      K chosen        I an expert's width

A `fan_out` module does nothing. It marks where a tensor passes from work that is done once to work
that splits by head, column or word, which is where tensor parallelism attaches.
"""
