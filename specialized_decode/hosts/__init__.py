"""What users call: transformers' `generate`, and the entry points for hosts with a model or a scheduler of their own."""
