"""The bytes and FLOPs of a step, from a config's fields alone. docs/roofline.md has the accounting rules."""
