"""The Transformer Neural Decision Process (TNDP) of Huang, Guo, Acerbi and Kaski (NeurIPS 2024).

The paper's method is in five files:

    network.py               an encoder, and then the heads (Figure 2a)
    encoders/transformer.py  the data embedder and the transformer (Section 4.1, Appendix B)
    heads/outcomes.py        the prediction head and its loss (Eq. 7)
    heads/rows.py            the query head, which is the policy (Eq. 8)
    train.py                 the reward (Eq. 9), the policy's loss (Eq. 10) and the loop (Algorithm 1)

The other encoders and heads serve tasks that the paper doesn't have; `aids/` and `extensions/` add to its training.
`presets.py` picks the settings for a task, and `parts.py` builds what they name.
"""
