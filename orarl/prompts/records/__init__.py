"""Turn the rows of a data file into records.

`reading` is the entry point. For each file, `infer_schema` decides which column holds which field, with `label_kinds`
for what the labels mean. `record_maker` then reads every row by that schema, with `layouts` for the chat formats.
"""
