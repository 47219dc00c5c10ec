"""Encoders: each turns the results so far, and the candidate designs, into the vectors that the heads read.

To add one, subclass `base.Encoder` in a new file here, and give it an `EncoderEntry` in `parts.ENCODERS`.
`TNDP(..., tokens=NAME)` then uses it. docs/extending.md has the steps.
"""
