"""The words that people type in place of a number, in lower case. Every reader of cells takes them from here."""

# No value, whatever the column.
NO_VALUE = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "not available", "not recorded"}
    | {"not done", "not measured", "not ordered", "not performed", "not run", "not tested", "untested"}
    | {"pending", "(pending)", "result pending", "tbd", "awaited", "awaiting", "in progress", "to follow"}
)
# No label. "None" and a dash may be findings, such as no toxicity.
NO_LABEL = NO_VALUE | {"?", "missing"}
# No number.
NOT_MEASURED = NO_LABEL | {"none", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
# A laboratory got a sample, and no result from it.
SPOILT = frozenset(
    {"canceled", "cancelled", "clotted", "haemolysed", "haemolyzed", "hemolysed", "hemolyzed", "rejected"}
    | {"insufficient", "insufficient sample", "qns"}
)
# Beyond what an assay can measure, with no number for its limit.
BELOW_RANGE = frozenset(
    {"not detected", "none detected", "undetected", "undetectable", "below detection", "below detection limit"}
    | {"bdl", "blq", "bloq", "bql"}
    | {f"<{space}{limit}" for space in ("", " ") for limit in ("dl", "lod", "loq", "lloq")}
)
NEGATIVE = frozenset({"negative", "neg"})  # among amounts, it is below the assay's cut-off
ABOVE_RANGE = frozenset({"alq", "aloq", ">uloq", "> uloq"})

# The results 1 and 0.
YES = frozenset({"yes", "y", "true", "positive", "pos", "right", "correct", "hit", "active"})
NO = frozenset({"no", "n", "false", "negative", "neg", "wrong", "incorrect", "miss", "inactive"})
